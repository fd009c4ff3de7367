"""Logs, traces and the audit trail."""

from typing import Literal

from pydantic import BaseModel, Field


class ObserveSettings(BaseModel):
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least severe level that is logged."
    )
    log_format: Literal["auto", "json", "text"] = Field(
        default="auto", description="auto is text on a terminal, and JSON elsewhere."
    )
