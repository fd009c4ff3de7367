"""What an event costs from its bytes to its name, in calls."""

import inspect
import sys
from collections import Counter

import pytest

from onceward.transport.message import Message, Reading
from tests.speed.test_counts import metered
from tests.support.sidecars_topics import event

BATCH = 50


async def calls_to_sort(intake, count, **attributes):
    messages, calls = [], Counter()
    for n in range(count):
        it = event("shop.plain", {"order": f"o-{n}", "cents": 1200, "note": "n"}, **attributes)
        messages.append(Message("payments.actions", 0, n, it.value, it.headers))

    def count_call(frame, kind, function):
        if kind == "c_call":
            calls[function.__qualname__] += 1
        elif kind == "call" and "<" not in frame.f_code.co_name:  # Python 3.12 inlines those.
            calls["coroutine" if frame.f_code.co_flags & inspect.CO_COROUTINE else "function"] += 1

    sys.setprofile(count_call)
    try:
        await intake._sort(messages, Reading({}))
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("binary", [False, True])
async def test_an_event_is_read_once_and_validated_once_with_no_coroutine(
    own_redis, tmp_path, binary
):
    async with metered(own_redis, tmp_path, warm=False) as meter:
        usual = {"binary": binary, "time": "2030-01-01T00:00:00.123Z"}
        _, one, many = [
            await calls_to_sort(meter.node.intake, count, **usual) for count in (1, 1, 1 + BATCH)
        ]
    each = {name: count / BATCH for name, count in (many - one).items()}
    assert "coroutine" not in each
    assert (each["Decoder.decode"], each["SchemaValidator.validate_json"]) == (1, 1)
    assert each["function"] <= (42 if binary else 36)
