"""The `plugins.browser` section."""

import shutil
from pathlib import Path
from typing import Annotated, Self

import httpx2
from pydantic import AfterValidator, Field, model_validator

from onceward import Secret
from onceward_handlers.common.actions import Action, PayloadField
from onceward_handlers.common.config import Closed, Name, Seconds, Timeout, UserPath, is_loopback
from onceward_handlers.common.outcomes import Statuses
from onceward_handlers.common.template import PathTemplate, Scalar, check_names, names_in
from onceward_handlers.common.web import Destination, ResponseBytes, Url

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")

Selector = Annotated[str, Field(min_length=1)]


def _program(name: str) -> str:
    if found := next(filter(None, map(shutil.which, [name] if name else _PROGRAMS)), None):
        return found
    raise ValueError(f"cannot find {name or 'Chromium'}; install it, or give its path here")


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return path


class Place(Closed):
    path: PathTemplate
    query: dict[str, Scalar] = Field(default={})


class Login(Place):
    username: Selector
    password: Selector
    click: Selector


class Account(Closed):
    username: str | None = None
    password: Secret | None = None
    storage_state: Annotated[UserPath, AfterValidator(_existing)] | None = None

    @model_validator(mode="after")
    def _check_way_in(self) -> Self:
        if bool(self.username) != bool(self.password) or not (self.username or self.storage_state):
            raise ValueError("give username and password, or storage_state")
        return self


class Form(Place):
    fill: dict[Selector, Scalar] = Field(default={})
    select: dict[Selector, Scalar] = Field(default={})
    tick: list[Selector] = Field(default=[])
    click: Selector
    posts_to: PathTemplate | None = None
    applied: Selector
    rejected: Selector | None = None
    statuses: Statuses = Field(default={})


class History(Place):
    ready: Selector
    rows: Selector
    empty: Selector | None = None
    next: Selector | None = None
    proves_absence: bool = True


class Submission(Action):
    timeout: Timeout = 60
    settle: Seconds
    form: Form
    history: History | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_account(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(fields := given.get("fields") or {}, dict):
            account = PayloadField(type="string", description="The account that submits it.")
            return given | {"fields": {"account": account} | fields}
        return given

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        form, history = self.form, self.history
        entered = [form.path, form.query, form.fill, form.select]
        check_names("form", [*entered, form.posts_to], self.placeholders())
        if history:
            check_names("history", [history.path, history.query], self.placeholders())
            if "key" not in names_in(entered):
                raise ValueError("form must enter ${key}, or history cannot find it")
        return self


class Site(Destination):
    chromium: Annotated[str, AfterValidator(_program)] = Field(default="", validate_default=True)
    sandbox: bool = True
    max_response_bytes: ResponseBytes = 32 * 1024 * 1024  # A site's scripts can be large.
    max_pages: int = Field(default=4, ge=1, le=100)
    also_load_from: list[Url] = Field(default=[])
    reads_by_post: list[PathTemplate] = Field(default=[])
    logged_in: Selector
    login: Login | None = None
    accounts: dict[Name, Account] = Field(min_length=1)
    actions: dict[str, Submission] = Field(min_length=1)

    @property
    def shortest_timeout(self) -> float:
        return min(action.timeout for action in self.actions.values())

    @model_validator(mode="after")
    def _check_other_origins(self) -> Self:
        """A password can be typed at any of them."""
        for url in map(httpx2.URL, self.also_load_from):
            if url.scheme == "http" and not (self.insecure or is_loopback(url.host)):
                raise ValueError(
                    f"also_load_from has {url}, which is not encrypted; "
                    "use https://, or set insecure: true"
                )
        return self

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if self.login is None and any(account.username for account in self.accounts.values()):
            raise ValueError("an account has a username, so login must say where to enter it")
        if self.login:
            check_names("login", [self.login.path, self.login.query], [])
        return self
