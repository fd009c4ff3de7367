"""Action types that are declared in configuration: their payload, key, budgets and dependencies."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from decimal import Decimal, InvalidOperation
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

from onceward import Budget, Context, Effect, Handler, Rejected, handler
from onceward_handlers.common.config import Closed
from onceward_handlers.common.template import (
    Scalar,
    Values,
    as_text,
    check_names,
    fill_text,
    names_in,
    values_of,
)


class DeclaredBudget(Closed):
    """See `onceward.Budget`. The name and the amount can take fields of the payload."""

    name: Scalar
    amount: Scalar = "1"
    limit: Decimal
    per: float | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = list(names_in(self.amount))
        if names and self.amount != f"${{{names[0]}}}":
            raise ValueError("amount is a number, or one placeholder such as ${data.cents}")
        if "key" in self.names():
            raise ValueError("a budget cannot use ${key}, which no two effects share")
        self.filled(dict.fromkeys(self.names(), 1))
        return self

    def names(self) -> list[str]:
        return list(names_in([self.name, self.amount]))

    def filled(self, values: Values) -> Budget:
        for name in self.names():
            if not as_text(values.get(name)):
                raise ValueError(f"{name.removeprefix('data.')} is required")
        try:
            amount = Decimal(fill_text(self.amount, values))
        except InvalidOperation:
            raise ValueError(f"the amount {self.amount} must be a number") from None
        return Budget(fill_text(self.name, values), amount=amount, limit=self.limit, per=self.per)


def _each_name_once(declared: list[DeclaredBudget]) -> list[DeclaredBudget]:
    terms = {(it.name, it.limit, it.per) for it in declared}
    if len(terms) > len({it.name for it in declared}):
        raise ValueError("one name has two limits or windows; give each a name")
    return declared


Budgets = Annotated[list[DeclaredBudget], Field(max_length=10), AfterValidator(_each_name_once)]


def cap(
    effect: Effect[Any, Any],
    declared: Sequence[DeclaredBudget],
    fields: Collection[str] | None,
    payload_of: Callable[[Any], Mapping[str, Any]] = dict,
) -> None:
    """Give an effect its budgets. `fields` are the payload's, or None if it can have any."""
    for it in declared if fields is not None else ():
        check_names("budgets", [it.name, it.amount], [f"data.{name}" for name in fields or ()])

    async def name_them(key: str, request: Any) -> list[Budget]:
        values = values_of(payload_of(request))
        try:
            return [it.filled(values) for it in declared]
        except ValueError as error:  # No later try would do better.
            raise Rejected(f"the payload does not fit its budgets: {error}") from None

    if declared:
        effect.budgets(name_them)


Payload = dict[str, Any]
Model = type[BaseModel]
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


class Fixed(Closed):
    """The settings that every handler with a payload model of its own has."""

    depends_on: Names = Field(default=[])
    budgets: Budgets = Field(default=[])

    def declare(
        self, type: str, send: Effect[Any, Any], model: Model, uses: Sequence[object] = ()
    ) -> Handler:
        cap(send, self.budgets, model.model_fields)
        held_by = dependencies(self.depends_on, model)
        return handler(type, key="reference", depends_on=held_by, uses=uses)(send.as_handler())


def dependencies(
    templates: list[str], model: Model | None = None
) -> list[str] | Callable[[Any], list[str]]:
    """A handler's `depends_on`, from names such as `crm:${data.customer}`."""
    if model:
        check_names("depends_on", templates, [f"data.{name}" for name in model.model_fields])
    if not any(names_in(templates)):
        return templates
    return lambda payload: [fill_text(it, values_of(dict(payload))) for it in templates]
