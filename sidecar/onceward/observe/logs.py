"""Structured logs on standard error."""

import logging
import sys
from typing import Any

import structlog

from onceward.secrets import scrub
from onceward.settings.observe import ObserveSettings


def configure_logs(settings: ObserveSettings) -> None:
    text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    render: Any = structlog.processors.JSONRenderer()
    if text:
        render = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _scrub,
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # It logs every retry of an outage. Onceward reports the cause once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _scrub(_logger: Any, _method: str, event: Any) -> Any:
    return {name: scrub(it) if isinstance(it, str) else it for name, it in event.items()}
