"""Which errors are one cause."""

import pytest

from onceward.core.record import Record
from onceward.runtime.causes import error_of


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("KeyError: 'total'", "KeyError: 'total'"),
        ("ValueError: big order is not Acme Ltd's", "ValueError: … is not …'s"),
        ("ValueError: no rate for 'EUR'", "ValueError: no rate for '…'"),
        ("ValueError: 250 is too much", "ValueError: … is too much"),
        ("pay: it answered 503 to req_8Hx2k9 after 1.25 s", "pay: it answered 503 to … after … s"),
        ("S3Error: ana@example.org at 2026-01-31T09:30:00Z", "S3Error: … at …"),
    ],
)
def test_what_differs_between_actions_is_left_out(error, cause):
    record = Record(id="0" * 24, type="t", key="big order", lane="t", created_ms=1, since_ms=1)
    record.scope, record.reason = "Acme Ltd", f"8 attempts failed: {error}"
    record.payload = b'{"price": {"currency": "EUR", "cents": 250}, "gift": "no"}'
    assert error_of(record) == cause
