"""What the store holds, and the checker's verdict on a fleet's whole run."""

import asyncio
from collections import Counter

import msgspec

from onceward.app.backend import connect
from onceward.core.history import history_of
from onceward.core.identity import action_id
from onceward.settings.load import load_settings
from tests.support.checker import check


def operate(fleet, work):
    """The result of `await work(backend)`, for what would cost a process as a command."""

    async def run():
        names = ("kafka", "redis", "namespace")
        settings = load_settings({name: fleet.settings[name] for name in names}, {})
        async with connect(settings) as backend:
            return await work(backend)

    return asyncio.run(run())


def records(fleet, type, keys, scope="c"):
    """The records of those of these actions that have been admitted, by key."""

    async def load(backend):
        ids = [action_id(backend.settings.namespace, type, scope, key) for key in keys]
        return await backend.engine.records(ids)

    return {it.key: it for it in operate(fleet, load) if it}


def judge(fleet, provider, submitted, gated=()):
    """Assert every guarantee on a run that has come to rest. Returns the histories by key."""
    topics = fleet.topics

    async def outbox_depth(backend):
        return (await backend.engine.store.depth([])).outbox

    fleet.until(lambda: not topics.lag(), "the offsets to be committed")
    fleet.until(lambda: not operate(fleet, outbox_depth), "the outbox to be published")
    topics.catch_up()
    events = list(topics.events)
    ids = sorted({it["subject"] for it in events})

    async def load(backend):
        pages = [ids[start : start + 500] for start in range(0, len(ids), 500)]
        return [it for page in pages for it in await backend.engine.records(page)]

    stored = operate(fleet, load)
    histories = {it.id: [msgspec.structs.asdict(e) for e in history_of(it)] for it in stored}
    violations = check(
        ledger=provider.ledger(),
        outbox=events,
        submitted=submitted,
        histories=histories,
        states={it.id: it.state.value for it in stored},
        gated=gated,
    )
    assert not violations, "\n".join([*map(str, violations[:20]), fleet.logs()])
    repeated = [id for id, count in Counter(it["id"] for it in events).items() if count > 1]
    assert not repeated, f"a reader of committed records got these twice: {repeated[:20]}"
    assert not [it.id for it in stored if it.alarms], fleet.logs()
    assert not any("Traceback" in it.log for it in fleet.sidecars), fleet.logs()
    return {it.key: histories[it.id] for it in stored}


def entries(history, what):
    return [entry for entry in history if entry["what"] == what]
