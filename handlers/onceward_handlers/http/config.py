"""The `plugins.http` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from onceward_handlers.common.actions import Action
from onceward_handlers.common.config import Closed, Timing
from onceward_handlers.common.lists import Pages, Pointer
from onceward_handlers.common.outcomes import Statuses
from onceward_handlers.common.template import PathTemplate, Scalar, check_names, names_in
from onceward_handlers.common.web import Auth, Destination, HeaderName, fit_for_header

Headers = dict[HeaderName, Annotated[Scalar, AfterValidator(fit_for_header)]]


class Request(Closed):
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: PathTemplate
    query: dict[str, Scalar] = Field(default={})
    headers: Headers = Field(default={})
    body: Any = Field(default=None, alias="json")
    form: dict[str, Scalar] | None = None

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.body is not None and self.form is not None:
            raise ValueError("give json or form, not both")
        check_names("headers", self.headers, ["key"])
        return self

    def templates(self) -> list[Any]:
        return [self.path, self.query, self.headers, self.body, self.form]


class Lookup(Request):
    method: Literal["GET", "POST"] = "GET"
    items: Pointer | None = None
    pages: Pages | None = None
    equals: dict[Pointer, Scalar] = Field(default={})
    contains: dict[Pointer, Scalar] = Field(default={})
    sparse: bool = False
    absent: list[Literal[204, 404, 410]] = Field(default=[])
    result: dict[str, Pointer] = Field(default={})
    proves_absence: bool = True

    @model_validator(mode="after")
    def _check_can_tell(self) -> Self:
        if (self.items is None) != (self.pages is None):
            raise ValueError("items and pages go together; for a list of one page, pages: none")
        if self.sparse and self.items is None:
            raise ValueError("sparse needs items, or any answer at all would read as no match")
        # A server ignores a filter that it does not know, and then every item would match.
        in_path = self.items is None and "key" in names_in(self.path)
        if not in_path and "key" not in names_in([self.equals, self.contains]):
            raise ValueError("equals or contains must compare a field with ${key}")
        return self

    def templates(self) -> list[Any]:
        return [*super().templates(), self.equals, self.contains]


class Call(Action, Timing):
    request: Request
    statuses: Statuses = Field(default={})
    applied_if: dict[Pointer, Any] = Field(default={})
    result: dict[str, Pointer] = Field(default={})
    lookup: Lookup | None = None

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        self.fields = self.fields or {}
        check_names("request", self.request.templates(), self.placeholders())
        if self.lookup:
            check_names("lookup", self.lookup.templates(), self.placeholders())
            if set(self.lookup.result) != set(self.result):
                raise ValueError("result and lookup.result must have the same names")
        relies_on_key = self.lookup or self.key_window or self.callback_within
        if relies_on_key and "key" not in names_in(self.request.templates()):
            raise ValueError("request must carry ${key}, or the provider cannot recognise it")
        return self


class Provider(Destination):
    auth: Auth | None = None
    headers: Headers = Field(default={})
    actions: dict[str, Call] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_headers(self) -> Self:
        check_names("headers", self.headers, ["key"])
        return self
