"""Errors that Onceward reports to people. Each message names the cause and the remedy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

__all__ = ["BadInput", "OncewardError", "SetupError", "Unavailable"]


class OncewardError(Exception):
    """The root of Onceward's errors. The command line prints these without a traceback."""


class SetupError(OncewardError):
    """A setting, plugin or server makes it unsafe or impossible to start."""


class BadInput(OncewardError):
    """An event or request that can never be processed as it stands.

    `code` is one of a few stable words, fit for a metric label: `not_cloudevent`, `too_large`,
    `too_deep`, `invalid_payload`, `unknown_type`, `missing_key`, `conflict`, `too_old`,
    `unauthorized`, `not_found` and `refused`.
    """

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Unavailable(OncewardError):
    """A server gave no answer. What was asked of it may or may not have happened."""


class StoreFull(Unavailable):
    """The store has no room for new actions. Nothing of the refused change was written."""


class StoreLost(Unavailable):
    """The store lost acknowledged writes and is closed until it is recovered."""


class NotRecorded(Unavailable):
    """A server failed before a decision was sent to it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"nothing was recorded: {cause}")
        self.cause = cause


@contextmanager
def before_writing(has_begun: Callable[[], object] = lambda: False) -> Iterator[None]:
    """Around what a decision only reads, or around all of it with a test of whether it wrote."""
    try:
        yield
    except Unavailable as error:
        cause = error.cause if isinstance(error, NotRecorded) else str(error)
        if not has_begun():
            raise NotRecorded(cause) from None
        if isinstance(error, NotRecorded):  # That is true only of its latest part.
            raise Unavailable(cause) from None
        raise


def missing_extra(extra: str, what: str) -> SetupError:
    return SetupError(
        f"{what} needs the extra {extra}: in a checkout of Onceward, run pip install '.[{extra}]'"
    )
