"""A secret stays out of receipts and histories, also as a client's error spells it."""

import httpx2
import pytest
from pydantic import TypeAdapter

from onceward import NotApplied, Secret
from onceward.client import Client
from onceward.settings.security import read_password
from tests.rules.test_handlers import outcome, performing

TOKEN = "hunter2+ab/cd=="
TWO_LINES = "hunter2-first\nsecond"


@pytest.mark.parametrize(
    ("secret", "quoted"),
    [
        (TOKEN, str(httpx2.URL("https://psp.example/charges", params={"api_key": TOKEN}))),
        (TWO_LINES, f"Illegal header value {TWO_LINES.encode()!r}"),
    ],
)
async def test_an_escaped_secret_is_blanked_out(bank, secret, quoted):
    TypeAdapter(Secret).validate_python(secret)
    action = await outcome(performing(bank.effect("pay", NotApplied(quoted))), max_attempts=1)
    assert "***" in action.reason
    assert "hunter2" not in f"{action.receipt}{action.history}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_secret_file_is_read_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "secret").write_text(TWO_LINES + "\n", encoding, newline="\r\n")
    assert TypeAdapter(Secret).validate_python({"file": str(file)}).get_secret_value() == TWO_LINES
    file.write_text(TOKEN + "\n", encoding, newline="\r\n")
    assert read_password("redis_password_file", file) == TOKEN
    with Client(token_file=file) as client:
        assert client._to.headers() == {"authorization": f"Bearer {TOKEN}"}
