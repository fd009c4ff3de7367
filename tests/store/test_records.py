"""A record reads back as it was written, and is never written back with less than it had."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from importlib.resources import files

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct
from msgspec.structs import replace

from onceward.core.facts import encode_over
from onceward.core.record import Quarantine, Record, Send, SendStatus, Stamp, Standing, Step, Terms
from onceward.core.states import State
from onceward.store.protocol import Stored
from onceward.store.records import Unreadable, pack, pack_tombstone, unpack

BLANK = Record(id="a" * 24, type="t", key="k", lane="t", created_ms=1, since_ms=1)
SENT = (Send(1, (0, 1), 1, 2),)
VALUES = st.builds(
    lambda size, n: b'"%b%d"' % (b"x" * size, n), st.integers(0, 3000), st.integers()
)


def step(name, request=b"{}", result=b"null", **more):
    return Step(name, "effect", "provider", Terms(1, 1), request, SENT, result=result, **more)


def stored(record):
    body, parts = pack(record)
    return Stored(record.id, Stamp(), body, parts=parts)


@pytest.mark.parametrize("state", [State.RUNNING, State.SUCCEEDED])
@given(st.lists(st.tuples(VALUES, VALUES), max_size=30), VALUES, st.binary(max_size=5000))
def test_a_record_of_any_size_reads_back(state, pairs, payload, history):
    record = replace(
        BLANK,
        state=state,
        payload=payload,
        history=history,
        steps=tuple(step(f"s{n}", *pair) for n, pair in enumerate(pairs)),
        remembered={f"v{n}": value for n, (value, _) in enumerate(pairs)},
        quarantine=Quarantine("s", "e", payload, Standing("", {}), (), 1),
    )
    assert replace(unpack(stored(record)), parts={}) == record


def test_a_record_that_lacks_a_part_is_unreadable():
    whole = stored(replace(BLANK, payload=b'"%b"' % (b"x" * 5000)))
    with pytest.raises(Unreadable):
        unpack(replace(whole, parts={}))


FINISHED = replace(BLANK, state=State.SUCCEEDED, steps=(step("s"),), result=b'"done"')


def test_the_dictionary_that_stored_records_need_is_unchanged():
    dictionary = (files("onceward.store") / "finished.zdict").read_bytes()
    assert sha256(dictionary).hexdigest()[:32] == "9c318a7d120896828d3a5441ee533b99"


def test_a_finished_record_that_is_cut_short_is_unreadable():
    whole = stored(FINISHED)
    for size in range(len(whole.body)):
        with pytest.raises(Unreadable):
            unpack(replace(whole, body=whole.body[:size]))


def test_sidecars_on_several_threads_compress_side_by_side():
    records = [replace(FINISHED, result=b"%d" % n * 500) for n in range(4000)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda it: unpack(stored(it)), records)) == records


def newer(record, within, extra):
    fields = [*msgspec.structs.astuple(record)]
    if within == "record":
        fields.append(extra)
    else:
        at = Record.__struct_fields__.index(within)
        (inner,) = fields[at] if within == "steps" else [fields[at]]
        longer = [*msgspec.structs.astuple(inner), extra]
        fields[at] = [longer] if within == "steps" else longer
    return Stored(record.id, Stamp(), b"\x01" + msgspec.msgpack.encode(fields))


@pytest.mark.parametrize("within", ["record", "steps", "quarantine"])
def test_a_record_that_uses_a_field_of_a_newer_release_is_left_alone(within):
    held = Quarantine("s", "e", b"{}", Standing("", {}), (), 1)
    record = replace(BLANK, steps=(step("s"),), quarantine=held, state=State.QUARANTINED)
    assert unpack(newer(record, within, None)) == record
    with pytest.raises(Unreadable, match="newer Onceward"):
        unpack(newer(record, within, "a value"))


def test_a_fact_keeps_the_members_of_a_newer_release():
    class Pause(Struct):
        by: str

    class Pauses(Struct):
        pauses: dict[str, Pause]

    old = b'{"pauses":{"a":{"by":"ana","until":5},"b":{"by":"bo","until":6}},"ramps":[1]}'
    new = encode_over(old, Pauses({"a": Pause("al"), "c": Pause("cy")}))
    assert new == b'{"pauses":{"a":{"by":"al","until":5},"c":{"by":"cy"}},"ramps":[1]}'


REFUSED = (Send(1, (0, 1), 1, 2, SendStatus.REFUSED),)


@pytest.mark.parametrize(
    ("steps", "had_effects"),
    [
        ((), False),
        ((replace(step("s"), sends=REFUSED),), False),
        ((step("s", matches=1),), True),
        ((step("open"),), None),
    ],
)
def test_a_tombstone_knows_whether_an_effect_was_applied(steps, had_effects):
    body = pack_tombstone(replace(BLANK, state=State.UNVERIFIABLE, steps=steps, erased=True))
    left = unpack(Stored(BLANK.id, Stamp(), body, tombstone=True))
    assert (left.state, left.had_effects, left.erased) == (State.UNVERIFIABLE, had_effects, True)
