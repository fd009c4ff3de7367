"""Action types that are declared in configuration: their payload, key and dependencies."""

from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
    with_config,
)
from pydantic_core import SchemaError
from typing_extensions import TypedDict

from onceward import Context, Handler, handler
from onceward_handlers.common.budgets import Budgets
from onceward_handlers.common.config import Closed
from onceward_handlers.common.template import check_names, fill_text, names_in, values_of

Payload = dict[str, Any]
Send = TypeVar("Send", bound=Callable[..., Any])

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": Annotated[int, Field(strict=True)],
    "number": Decimal,
    "boolean": Annotated[bool, Field(strict=True)],
    "strings": list[str],
    "json": Any,
}
_LIMITS_OF = {
    "string": {"max_length", "pattern", "choices"},
    "strings": {"max_length"},
    "integer": {"minimum", "maximum"},
    "number": {"minimum", "maximum"},
}

FieldName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | dict) else given


Names = Annotated[list[str], BeforeValidator(_listed)]


def _linear(pattern: str) -> str:
    """Pydantic's own engine takes linear time, so no payload can stall the sidecar with it."""
    try:
        TypeAdapter(Annotated[str, Field(pattern=pattern)])
    except SchemaError as error:
        raise ValueError(f"not a usable pattern: {str(error).splitlines()[-1]}") from None
    return pattern


class PayloadField(Closed):
    type: Literal["string", "integer", "number", "boolean", "strings", "json"]
    optional: bool = False
    description: str | None = None
    max_length: int | None = Field(default=None, ge=1)
    pattern: Annotated[str, AfterValidator(_linear)] | None = None
    choices: list[str] | None = Field(default=None, min_length=1)
    minimum: int | None = None
    maximum: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_type_alone(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        limits = self.model_fields_set - {"type", "optional", "description"}
        if stray := limits - _LIMITS_OF.get(self.type, set()):
            raise ValueError(f"{min(stray)} does not apply to the type {self.type}")
        if self.choices and len(limits) > 1:
            raise ValueError("choices takes no other limit beside it")
        return self

    def annotation(self) -> Any:
        limits = Field(
            description=self.description,
            max_length=self.max_length,
            pattern=self.pattern and f"^(?:{self.pattern})$",
            ge=self.minimum,
            le=self.maximum,
        )
        plain: Any = Literal[tuple(self.choices)] if self.choices else _TYPES[self.type]
        limited: Any = Annotated[plain, limits]
        return NotRequired[limited] if self.optional else limited


class Former(Closed):
    type: str = ""
    key: Names | None = None
    scope: Names | None = None
    renamed: dict[str, str] = Field(default={})


class Action(Closed):
    """See `onceward.handler` for all but `description`, `fields` and `budgets`."""

    description: str = ""
    fields: dict[FieldName, PayloadField] | None = None
    key: Names = Field(default=[])
    scope: Names = Field(default=[])
    ordered: bool = False
    consequence: Literal["high", "low"] = "high"
    depends_on: Names = Field(default=[])
    budgets: Budgets = Field(default=[])
    formerly: Annotated[list[str | Former], BeforeValidator(_listed)] = Field(default=[])

    @model_validator(mode="after")
    def _check_identity(self) -> Self:
        if self.fields is None:
            check_names("depends_on", self.depends_on, [f"data.{n}" for n in self.key + self.scope])
            return self
        required = [name for name, field in self.fields.items() if not field.optional]
        for name in self.key + self.scope:
            if name not in required:
                raise ValueError(f"key and scope take required fields, and {name} is not one")
        check_names("depends_on", self.depends_on, [f"data.{name}" for name in required])
        return self

    def placeholders(self) -> list[str]:
        return ["key", *(f"data.{name}" for name in self.fields or ())]

    def takes_payload(self, send: Send) -> Send:
        """Mark an effect whose request is the payload, and may be stored with former fields."""
        renames = [it.renamed for it in self.formerly if isinstance(it, Former) and it.renamed]

        def read(request: Payload) -> Payload:
            for renamed in renames:
                free = {old: new for old, new in renamed.items() if new not in request}
                request = {free.get(field, field): value for field, value in request.items()}
            return request

        if renames:
            send.__annotations__["payload"] = Annotated[Payload, AfterValidator(read)]
        return send

    def declare(
        self,
        type: str,
        run: Callable[[Context, Payload], Awaitable[Any]],
        uses: Sequence[object],
        lane: str = "",
    ) -> Handler:
        run.__doc__, run.__annotations__["payload"] = self.description, Payload
        if self.fields is not None:
            members = {name: field.annotation() for name, field in self.fields.items()}
            shape = TypedDict("Payload", members)  # type: ignore[misc]
            run.__annotations__["payload"] = with_config(ConfigDict(extra="forbid"))(shape)
        return handler(
            type,
            key=self.key,
            scope=self.scope,
            lane=lane,
            ordered=self.ordered,
            consequence=self.consequence,
            depends_on=dependencies(self.depends_on),
            uses=uses,
            formerly=[it if isinstance(it, str) else dict(it) for it in self.formerly],
        )(run)


def dependencies(
    templates: list[str], model: type[BaseModel] | None = None
) -> list[str] | Callable[[Any], list[str]]:
    """A handler's `depends_on`, from names such as `crm:${data.customer}`."""
    if model:
        check_names("depends_on", templates, [f"data.{name}" for name in model.model_fields])
    if not any(names_in(templates)):
        return templates
    return lambda payload: [fill_text(it, values_of(dict(payload))) for it in templates]
