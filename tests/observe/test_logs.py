import json
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from onceward import NotApplied, effect, handler
from onceward.runtime.telemetry import Logs
from onceward.testing import Sidecar


async def test_each_send_that_is_tried_again_is_logged_with_its_cause():
    refusals = ["401 from the bank", "503 from the bank"]

    @effect(timeout=1, settle=1)
    async def charge(key, order):
        if refusals:
            raise NotApplied(refusals.pop(0))

    @handler("bank.pay", key="n")
    async def pay(ctx, order: dict):
        await ctx.perform(charge, order)

    async with Sidecar(pay) as sidecar:
        sidecar._host.node.engine.observer.add(Logs())
        with capture_logs() as logs:
            action = await sidecar.run(await sidecar.submit(pay, {"n": 1}))
    assert action.state == "succeeded"
    assert [(it["event"], it["action"], it["reason"]) for it in logs] == [
        ("will try again", action.id, "charge: 401 from the bank"),
        ("will try again", action.id, "charge: 503 from the bank"),
    ]


LOGGING = r"""
import logging, sys, pydantic, structlog
from onceward import Secret
from onceward.observe.logs import configure_logs
from onceward.settings.observe import ObserveSettings

configure_logs(ObserveSettings(log_format=sys.argv[1]))
pydantic.TypeAdapter(Secret).validate_python("hunter2-token")
text = "\x1b[2J\u202ehunter2-token\nforged"
structlog.get_logger().info(text, plain=text, nested={"in": [text]}, error=ValueError(text))
try:
    raise ValueError(text)
except ValueError:
    structlog.get_logger().exception("ours")
    logging.getLogger("client").exception("theirs: %s", text)
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_field_or_logger_shows_a_secret_moves_the_cursor_or_forges_a_line(form):
    command = [sys.executable, "-c", LOGGING, form]
    log = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stderr
    assert log.count("***") == 7, log
    for hidden in ("\x1b", "\u202e", "hunter2", "\nforged"):
        assert hidden not in log


def test_a_json_line_keeps_any_integer_and_any_text():
    values = [1, 2**70, "plain", "caf\xe9"]
    code = LOGGING.partition("pydantic.TypeAdapter")[0]
    code += f"for it in {values!a}: structlog.get_logger().info('e', value=it)"
    log = subprocess.run([sys.executable, "-c", code, "json"], capture_output=True).stderr
    assert log.isascii() and [json.loads(it)["value"] for it in log.splitlines()] == values


def test_a_ready_made_handlers_info_is_logged_and_a_librarys_is_not():
    code = LOGGING.partition("pydantic.TypeAdapter")[0]
    code += "logging.getLogger('client').setLevel('INFO')\n"
    code += "for name in ('onceward.mcp', 'client'): logging.getLogger(name).info('ready')"
    log = subprocess.run([sys.executable, "-c", code, "json"], capture_output=True).stderr
    lines = map(json.loads, log.splitlines())
    assert [(it["logger"], it["level"]) for it in lines] == [("onceward.mcp", "info")]
