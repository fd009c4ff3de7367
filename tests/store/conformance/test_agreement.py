"""Random batches must leave every store as they leave SQLite."""

import random
from collections import Counter

from onceward.core.record import Stamp
from onceward.store.protocol import LeaseOp, Retire, Verdict
from onceward.store.sqlite import SqliteStore
from tests.store.helpers import LONG_MS, event, ident, opened, write


def shape(stamp):
    """What does not depend on the clock."""
    return stamp.version, stamp.fence, stamp.lease_until_ms > 0, stamp.turn > 0, stamp.waiting


def random_write(rng, action_id, stamp, children=(), stored_parts=()):
    def sometimes(chance, value, otherwise):
        return value if rng.random() < chance else otherwise

    terminal = sometimes(0.35, rng.choice([1, 1, 1, 2]), 0)
    retire = sometimes(0.6 * terminal, sometimes(0.01, Retire.TOMBSTONE, Retire.DELETE), Retire.NO)
    return write(
        action_id,
        sometimes(0.93, stamp, Stamp()),
        body=rng.randbytes(rng.randrange(20)),
        lane=f"lane{int(action_id, 16) % 2}",
        due_ms=rng.choice([None, 0, 5, 2**50]),
        scope=["", "a", "b"][int(action_id, 16) % 3],
        parts={} if retire else {it: it.encode() for it in rng.sample("xyz", rng.randrange(3))},
        stored_parts=stored_parts,
        lease=rng.choice(list(LeaseOp)),
        lease_ms=rng.choice([0, LONG_MS]),
        needs_lease=sometimes(0.1, True, False),
        not_after_ms=sometimes(0.03, 1, 0),
        facts=sometimes(0.05, (("fact", rng.randrange(2)),), ()),
        terminal=terminal,
        release=sometimes(0.1, rng.randrange(3), 0),
        closes_release=rng.randrange(3),
        events=sometimes(0.5, (event(action_id, rng.choice(["receipt", "state"])),), ()),
        index_add=sometimes(0.5, (("all", rng.randrange(3)),), ()),
        index_remove=sometimes(0.3, ("all",), ()),
        queue="" if int(action_id, 16) % 3 else rng.choice(["", "p", "q", "q"]),
        children=children,
        retire=retire,
    )


async def trace(store):
    rng, ids, seen, verdicts = random.Random(1), [ident(n) for n in range(20)], [], Counter()
    stamps, parts = dict.fromkeys(ids, Stamp()), {}
    for _ in range(150):
        batch = [
            random_write(
                rng,
                i,
                stamps[i],
                (random_write(rng, rng.choice(ids), Stamp()),) * n,
                parts.get(i, ()),
            )
            for i, n in zip(rng.sample(ids, 8), rng.choices([0, 1], [5, 1], k=8), strict=True)
        ]
        outcomes = await store.commit(0, batch)
        verdicts.update(outcome.verdict for outcome in outcomes)
        seen.append([shape(o.stamp) if o.verdict == "ok" else o.verdict for o in outcomes])
        if rng.random() < 0.2:
            claimed = await store.claim(0, {f"lane{rng.randrange(2)}": 100}, LONG_MS)
            seen.append(sorted(record.id for record in claimed.records))
        records = await store.load(ids)
        stamps = {i: r.stamp if r else Stamp() for i, r in zip(ids, records, strict=True)}
        parts = {r.id: set(r.parts) for r in records if r}
        seen.append([r and (shape(r.stamp), r.body, dict(r.parts), r.tombstone) for r in records])
        seen.append((await store.depth(["lane0", "lane1"])).due)
    seen += [await store.scan("all", limit=100), (await store.read_outbox(0, 10_000)).events]
    assert set(verdicts) == set(Verdict) - {Verdict.FULL}
    return seen


async def test_random_batches_have_the_same_outcomes_as_in_sqlite(store):
    async with opened(SqliteStore(None, wall=lambda: 1e9)) as reference:
        expected = await trace(reference)
    assert await trace(store) == expected
