"""Logs, traces and the audit trail."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, field_validator


class ObserveSettings(BaseModel):
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least severe level that is logged."
    )
    log_format: Literal["auto", "json", "text"] = Field(
        default="auto", description="auto is text on a terminal, and JSON elsewhere."
    )
    blocked_after: float = Field(
        default=1,
        ge=0.05,
        le=3600,
        description="Seconds after which code that blocks the event loop is reported.",
    )
    otlp_endpoint: str | None = Field(
        default=None,
        pattern=r"^https?://[^\s/]+(/\S*)?$",
        description="The URL of an OTLP/HTTP collector for traces. It needs the extra otel.",
    )
    trace_ratio: float = Field(
        default=1,
        ge=0,
        le=1,
        description="The share of actions without a traceparent that are traced.",
    )
    receipt_key: Path | None = Field(
        default=None, description="A signing key's file. With it, published events are signed."
    )
    stop_signing: bool = Field(
        default=False,
        description="Without a receipt_key, end the signing of a namespace's events.",
    )
    relay_history: bool = Field(
        default=False, description="Publish each ended action's history to the history topic."
    )

    @field_validator("log_level", mode="before")
    @classmethod
    def _fold_log_level(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value
