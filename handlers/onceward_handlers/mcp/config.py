"""The `plugins.mcp` section."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from onceward import Secret
from onceward_handlers.common.actions import Action
from onceward_handlers.common.config import Closed, Timing, UserPath
from onceward_handlers.common.lists import Pages, Pointer
from onceward_handlers.common.template import Scalar, as_text, fill_text, names_in
from onceward_handlers.common.web import Auth, Destination


def _pattern(text: str) -> str:
    try:
        re.compile(fill_text(text, {}))
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _read_or_write(given: Any) -> Any:
    if not (given == "read" or isinstance(given, dict)):
        raise ValueError("give `read`, or the settings of a write, with its timeout and settle")
    return None if given == "read" else given


Pattern = Annotated[str, AfterValidator(_pattern)]
Variable = Annotated[
    Secret, BeforeValidator(lambda it: as_text(it) if isinstance(it, int | float) else it)
]


class Lookup(Closed):
    tool: str
    arguments: dict[str, Any] = Field(default={})
    items: Pointer | None = None
    equals: dict[Pointer, Scalar] = Field(default={})
    pages: Pages | None = None
    found: Pattern | None = None
    absent: Pattern | None = None
    proves_absence: bool = True

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.items is None) == (self.found is None):
            raise ValueError("give items for an answer in JSON, or found for one in plain text")
        if self.found is not None and (self.equals or self.pages):
            raise ValueError("equals and pages go with items, not with found")
        if self.pages and self.pages.by in ("link", "link_header"):
            raise ValueError("a tool's pages go by cursor or number, or are none")
        self.proves_absence &= self.items is not None or self.absent is not None
        return self


class Write(Action, Timing):
    arguments: dict[str, Any] = Field(default={})
    applied_if: Pattern | None = None
    rejected_if: Pattern | None = None
    not_applied_if: Pattern | None = None
    lookup: Lookup | None = None

    @model_validator(mode="after")
    def _check_lookup_can_tell(self) -> Self:
        if stray := {"fields", "description", "callback_within"} & self.model_fields_set:
            raise ValueError(f"{min(stray)} does not apply to a server's tool")
        if "" in (self.rejected_if, self.not_applied_if):
            raise ValueError("give the words of the errors that prove that nothing was changed")
        if not (lookup := self.lookup):
            return self
        compared = set(names_in([lookup.equals, lookup.found]))
        asked = compared | set(names_in(lookup.arguments))
        if "key" in asked and not self.carries_key:
            raise ValueError("lookup uses ${key}, so put ${key} into one of the tool's arguments")
        if not (self.key or self.carries_key):
            raise ValueError("a lookup needs key, or ${key} in one of the tool's arguments")
        # What does not name the action in full would take another's effect for this one's.
        needed = [it for it in self.scope if f"data.{it}" not in asked] + self.key
        is_named = "key" in compared or (self.key and {f"data.{it}" for it in needed} <= compared)
        if (lookup.equals or lookup.found is not None) and not is_named:
            raise ValueError("equals or found must hold ${key}, or every field of key and scope")
        if not (lookup.equals or lookup.found is not None or self.carries_key):
            for it in self.key + self.scope:
                if it in self.arguments and self.arguments[it] != f"${{data.{it}}}":
                    raise ValueError(
                        f"arguments changes {it}, so say what a match holds with lookup.equals"
                    )
        return self

    @property
    def carries_key(self) -> bool:
        return "key" in names_in(self.arguments)

    @property
    def fixed(self) -> set[str]:
        """The arguments whose value is not the caller's to give."""
        return self.arguments.keys() - set(self.named())

    def named(self) -> Iterator[str]:
        """The caller's arguments on which this declaration relies."""
        yield from self.key + self.scope
        parts: list[Any] = [self.arguments, self.lookup and self.lookup.model_dump()]
        parts += [[it.name, it.amount] for it in self.budgets]
        yield from (it.removeprefix("data.") for it in names_in(parts) if it != "key")


class Server(Closed):
    command: list[Scalar] | None = Field(default=None, min_length=1)
    env: dict[str, Variable] = Field(default={})
    cwd: UserPath | None = None
    start_timeout: float = Field(default=60, gt=0, le=240)
    prefix: str = ""
    tools: dict[str, Annotated[Write | None, BeforeValidator(_read_or_write)]] = Field(min_length=1)
    """None is a read."""

    @model_validator(mode="after")
    def _check_lookups(self) -> Self:
        if bool(self.command) == isinstance(self, Remote):
            raise ValueError("give either command or url")
        for it in self.tools.values():
            if it and it.lookup and self.tools.get(it.lookup.tool):
                raise ValueError(f"{it.lookup.tool} is a write, so it cannot be a lookup")
        return self


class Remote(Server, Destination):
    auth: Auth | None = None

    @model_validator(mode="after")
    def _check_no_process(self) -> Self:
        if self.env or self.cwd:
            raise ValueError("env and cwd go with command, not with url")
        return self


def _local_or_remote(given: Any) -> Server:
    return (Remote if isinstance(given, dict) and "url" in given else Server).model_validate(given)


AnyServer: Any = Annotated[Server, BeforeValidator(_local_or_remote)]
