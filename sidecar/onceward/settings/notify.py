"""Who is told when an action needs a person."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field

from onceward.secrets import Secret
from onceward.settings.reach import Limited
from onceward.settings.work import Listed

Need = Literal["unknown", "stalled", "awaiting_approval", "quarantined", "alarm"]
_one_or_more = BeforeValidator(lambda it: it if isinstance(it, list | tuple) else [it])


class NotifySettings(Limited):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: Secret
    """That of a chat is a credential."""
    secret: Annotated[tuple[Secret, ...], _one_or_more] = ()
    when: Annotated[tuple[Need, ...], Listed] = Field(default=get_args(Need), min_length=1)
    console: str | None = Field(default=None, max_length=200, pattern=r"^https?://[^\s<>|?#@]+$")
    insecure: bool = False
    ca_file: Path | None = None
    proxy: str | None = None
