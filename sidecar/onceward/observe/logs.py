"""Structured logs on standard error."""

import json
import logging
import sys
import textwrap
from contextlib import suppress
from typing import Any

import orjson
import structlog

from onceward.core.text import printable
from onceward.secrets import scrub
from onceward.settings.observe import ObserveSettings


def configure_logs(settings: ObserveSettings) -> None:
    text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    render: list[Any] = [_as_json]
    if text:
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
        render = [_spell_out, console]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _scrub,
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # It logs every retry of an outage. Onceward reports the cause once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    logging.getLogger("onceward").setLevel(settings.log_level.upper())
    logging.lastResort = _Forwarder(logging.INFO)


def standard_logger() -> Any:
    """Writes to the `logging` logger "onceward", which is silent unless logging is set up."""
    logger = logging.getLogger("onceward")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    processors: list[Any] = [
        structlog.stdlib.filter_by_level,
        structlog.processors.format_exc_info,
        _scrub,
        structlog.processors.KeyValueRenderer(key_order=["event"]),
    ]
    return structlog.stdlib.BoundLogger(logger, processors, {})


class _Forwarder(logging.Handler):
    """Takes what libraries and plugins log, unless a plugin has set up `logging` itself."""

    def emit(self, record: logging.LogRecord) -> None:
        logger = structlog.get_logger()
        write = logger.error if record.levelno >= logging.ERROR else logger.warning
        if record.levelno < logging.WARNING:
            if not record.name.startswith("onceward."):
                return
            write = logger.info
        try:
            write(record.getMessage(), logger=record.name, exc_info=record.exc_info)
        except Exception:  # As with any handler: a faulty log call must not fail its caller.
            self.handleError(record)


def _scrub(_logger: Any, _method: str, event: Any) -> Any:
    return _scrubbed(event)


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(it) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(it) for it in value]
    if value is None or isinstance(value, int | float):
        return value
    return scrub(value if isinstance(value, str) else repr(value))


def _as_json(_logger: Any, _method: str, event: Any) -> str:
    """A line is ASCII, so that no text in it can steer a terminal, and its integers are exact.

    orjson neither escapes other characters nor writes an integer past 64 bits.
    """
    with suppress(orjson.JSONEncodeError):
        if (line := orjson.dumps(event)).isascii():
            return line.decode()
    return json.dumps(event, separators=(",", ":"))


def _spell_out(_logger: Any, _method: str, event: Any) -> Any:
    """Text from an event must not move the cursor, nor pass for a line of the log."""
    shown = {name: printable(it) if isinstance(it, str) else it for name, it in event.items()}
    if isinstance(traceback := event.get("exception"), str):
        shown["exception"] = textwrap.indent(printable(traceback, keep="\n"), "  ")
    return shown
