"""`onceward`, wrapped to send itself CRASH_SIGNAL at the point CRASH_AT. It is never shipped.

Three actions are under way, one for each kind of provider. Each waits at the point until all
have reached it, so that one signal finds all three exactly there.
"""

import asyncio
import os
import signal
import sys

from aiokafka import AIOKafkaConsumer

from onceward.cli.main import main
from onceward.runtime import sending
from onceward.runtime.attempt import Attempt
from onceward.runtime.gate import Reviewer
from onceward.runtime.relay import Relay
from onceward.runtime.sending import Dispatch
from onceward.runtime.telemetry import Observers
from onceward.runtime.worker import Worker
from onceward.transport.kafka import KafkaPublisher
from onceward.transport.kafka.publisher import Transactions

ACTIONS = 3
REACHED, WENT_ON = "crash point reached", "went on after the crash point"

_waiting = []
_passed = asyncio.Event()


def crash():
    if not _passed.is_set():
        print(REACHED, file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.Signals[os.environ["CRASH_SIGNAL"]])
        _passed.set()


async def crash_now(*_):
    crash()


async def stall(*_):
    await _passed.wait()


async def crash_with_the_last(*_):
    if not _passed.is_set():
        _waiting.append(task := asyncio.current_task())
        task.add_done_callback(lambda _: print(WENT_ON, file=sys.stderr, flush=True))
        if len(_waiting) == ACTIONS:
            crash()
        await stall()


def wrap(owner, name, *, before=None, after=None):
    original = getattr(owner, name)

    async def wrapped(*arguments, **options):
        if before:
            await before(*arguments)
        result = await original(*arguments, **options)
        if after:
            await after(*arguments)
        return result

    setattr(owner, name, wrapped)


def on_commits(wanted, count, then):
    """Call `then` as soon as the store has acknowledged such a change to `count` actions."""
    original, seen = Observers.all_committed, set()

    def committed(self, changes):
        for change in filter(wanted, changes):
            seen.add(change.id)
            if len(seen) == count:
                then()
        original(self, changes)

    Observers.all_committed = committed


def ended(change):
    return change.record.terminal


def publish_all_receipts_together():
    all_ended = asyncio.Event()
    on_commits(ended, ACTIONS, all_ended.set)
    wrap(Relay, "run", before=lambda *_: all_ended.wait())


def before_offset_commit():
    wrap(Attempt, "run", before=stall)
    wrap(AIOKafkaConsumer, "commit", before=crash_once_all_are_in)


def after_offset_commit():
    wrap(Attempt, "run", before=stall)
    wrap(AIOKafkaConsumer, "commit", after=crash_once_all_are_in)


async def crash_once_all_are_in(_, offsets):
    if sum(offset for offset, _note in offsets.values()) == ACTIONS:
        crash()


def after_lease():
    wrap(Attempt, "run", before=crash_with_the_last)


def after_intent():
    wrap(sending, "send", before=crash_with_the_last)


def after_provider_commit():
    wrap(sending, "send", after=crash_with_the_last)


def after_state_stored():
    async def once_the_reply_is_stored(_dispatch, lease, *_):
        await lease.engine.committer.drain()
        await crash_with_the_last()

    wrap(Dispatch, "run", after=once_the_reply_is_stored)


def after_outbox_write():
    wrap(Relay, "run", before=stall)
    on_commits(ended, ACTIONS, crash)


def during_publication():
    publish_all_receipts_together()
    wrap(Transactions, "_write", after=crash_now)


def after_publication():
    publish_all_receipts_together()
    wrap(KafkaPublisher, "publish", after=crash_now)


def after_repair():
    all_linked = asyncio.Event()
    on_commits(lambda change: change.record.links, ACTIONS, all_linked.set)

    async def repair_only_once_all_wait_for_it(worker, lease, *_):
        if lease.record.kind == "repair":
            await all_linked.wait()

    wrap(Worker, "_prepare", before=repair_only_once_all_wait_for_it)
    on_commits(lambda change: change.record.kind == "repair" and ended(change), 1, crash)


def after_verification():
    wrap(Reviewer, "_verify", after=crash_with_the_last)


def after_release():
    async def once_released(attempt, _):
        if attempt._lease.record.release:
            await crash_with_the_last()

    wrap(Attempt, "run", before=once_released)


if __name__ == "__main__":
    globals()[os.environ["CRASH_AT"]]()
    main(prog_name="onceward")
