"""`onceward`, killed at the point DIE_AT of a transaction that began ahead of its receipts."""

import asyncio
import os
import signal

from onceward.cli.main import main
from onceward.store.redis.shard import Shard
from onceward.transport.kafka import KafkaPublisher
from onceward.transport.kafka.publisher import Transactions

POINTS = ("cursor_without_its_commit", "cursor_without_records", "records", "commit")


def die_at(point):
    expect, write, commit, run = (
        KafkaPublisher.expect,
        Transactions._write,
        Transactions.commit,
        Shard.run,
    )
    foretold = set()

    def reach(name, cursor):
        if name == point and cursor in foretold:
            os.kill(os.getpid(), signal.SIGKILL)

    def expecting(publisher, action_id, cursor):
        expect(publisher, action_id, cursor)
        if cursor:
            foretold.add(cursor)
            beginning = publisher._transactions.beginning
            beginning.add_done_callback(lambda _: reach(POINTS[0], cursor))

    async def running(shard, script, args, *blobs):
        if point == POINTS[0] and "entry" in args:
            await asyncio.sleep(1)  # The kill comes first, if the relay took the hint.
        return await run(shard, script, args, *blobs)

    async def writing(transactions, records):
        if transactions.beginning:
            await transactions.beginning
        reach("cursor_without_records", transactions._cursor)
        await write(transactions, records)
        reach("records", transactions._cursor)

    async def committing(transactions, records, cursor):
        await commit(transactions, records, cursor)
        reach("commit", cursor)

    KafkaPublisher.expect, Shard.run = expecting, running
    Transactions._write, Transactions.commit = writing, committing


if __name__ == "__main__":
    die_at(os.environ["DIE_AT"])
    main()
