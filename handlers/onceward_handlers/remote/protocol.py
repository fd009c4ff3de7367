"""The messages of the remote protocol. `python -m` on this module writes their JSON Schemas."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from onceward_handlers.common.config import Closed, Seconds


class ActionName(BaseModel):
    id: str
    type: str
    key: str = Field(description="The logical key.")
    scope: str


class Work(BaseModel):
    """What is stored with the intent, and so is the same in every call about one step."""

    action: ActionName
    step: str
    data: dict[str, Any] = Field(description="The action's payload.")
    results: dict[str, Any] = Field(description="The results of the earlier steps, by name.")


class ReadCall(Work):
    """The body of POST /STEP/lookup, /STEP/check and /STEP/undo/lookup."""

    key: str = Field(
        pattern="^[0-9a-f]{32}$",
        description="The external key. Store it with the effect. An undo has a key of its own.",
    )
    result: Any = Field(default=None, description="In an undo: the result that is to be undone.")


class SendCall(ReadCall):
    """The body of POST /STEP/send and /STEP/undo/send."""

    send: int = Field(ge=1, description="Counts the sends under this key.")
    deadline: datetime = Field(description="Start no write after this time.")


class Applied(Closed):
    """It is done."""

    outcome: Literal["applied"]
    result: Any = None


class Refuted(Closed):
    """This send certainly changed nothing. not_applied is tried again, and rejected is final."""

    outcome: Literal["not_applied", "rejected"]
    reason: str = ""
    retry_after: Seconds = Field(default=0, description="Seconds until the next try, at least.")


class Pending(Closed):
    """The provider took it, and a lookup or a callback will tell the outcome."""

    outcome: Literal["accepted"]
    reason: str = ""


class LookupReply(Closed):
    """Everything that exists under the key, each in the form of a send's result."""

    matches: list[Any] | None = Field(description="Null is an empty list.")


class IsClear(Closed):
    """The send may go."""

    verdict: Literal["clear"]
    evidence: Any = None


class RepairAction(Closed):
    type: str
    data: Any = None


class IsStale(Closed):
    """Hold the action until the dependency can be trusted again."""

    verdict: Literal["stale"]
    dependency: str = Field(min_length=1, max_length=200)
    reason: str = ""
    repair: RepairAction | None = None


class IsObsolete(Closed):
    """The send is no longer wanted."""

    verdict: Literal["obsolete"]
    reason: str


SEND_REPLY: TypeAdapter[Applied | Refuted | Pending] = TypeAdapter(
    Annotated[Applied | Refuted | Pending, Field(discriminator="outcome", title="SendReply")]
)
LOOKUP_REPLY = TypeAdapter(LookupReply)
CHECK_REPLY: TypeAdapter[IsClear | IsStale | IsObsolete] = TypeAdapter(
    Annotated[IsClear | IsStale | IsObsolete, Field(discriminator="verdict", title="CheckReply")]
)


def schema_files() -> dict[str, str]:
    messages: dict[str, TypeAdapter[Any]] = {
        "send-call": TypeAdapter(SendCall),
        "read-call": TypeAdapter(ReadCall),
        "send-reply": SEND_REPLY,
        "lookup-reply": LOOKUP_REPLY,
        "check-reply": CHECK_REPLY,
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.schema.json": json.dumps(dialect | message.json_schema(), indent=2) + "\n"
        for name, message in messages.items()
    }


if __name__ == "__main__":
    for file_name, text in schema_files().items():
        Path(sys.argv[1], file_name).write_text(text)
