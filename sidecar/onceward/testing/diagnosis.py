"""Naming a handler's mistakes, from what truly happened beside what the sidecar recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from onceward.core.history import history_of
from onceward.core.identity import external_key
from onceward.core.record import Record, SendStatus, Step
from onceward.core.rules.samples import NO_CONTROL_SHOWN
from onceward.core.states import State
from onceward.plugins.effects import is_async
from onceward.runtime import calls
from onceward.runtime.attempt import LATE_STEP
from onceward.runtime.sending import UNFIT, misfit, result_bytes
from onceward.testing.faults import (
    CUTS,
    ERROR_IN_200,
    MARK,
    SERVER_ERROR,
    SIGN_IN_PAGE,
    Cut,
    Interceptor,
    cut_in_thread,
    intercepted_by,
)
from onceward.testing.report import Counts, Lag, Mistake, shown, verdict_of
from onceward.testing.witness import ASK_TIMEOUT_MS, Sent

_MAX_REQUESTS = 5


@dataclass
class Trial:
    """All that is known after one path."""

    action: Record
    records: list[Record]
    """With its repairs and compensations."""
    belief: str
    counts: Counts
    sends: list[Sent]
    receipts: int
    missed: dict[str, bool]
    """The external keys that a lookup failed to find in time, and whether it found them later."""
    guesses: list[Mistake]
    """Of a lookup that was given failed and odd reads."""
    lags: list[Lag]
    """Measured on the clean path."""


def steps_of(records: list[Record], sends: list[Sent]) -> Iterator[tuple[Step, list[Sent]]]:
    for record in records:
        for step in record.steps:
            key = external_key(record.id, step.name)
            yield step, [sent for sent in sends if sent.key == key]


def was_missed(step: Step, sends: list[Sent]) -> bool:
    """The provider applied it, and the lookup answered "no match" when `settle` had passed."""
    if any(it.applied and step.sends[it.number - 1].status is SendStatus.ABSENT for it in sends):
        return True
    answered = (
        step.terms.lookup and step.looked_at_ms > 0 and step.last_error in ("", NO_CONTROL_SHOWN)
    )
    return step.open and answered and any(sent.applied for sent in sends)


def mistakes_in(trial: Trial, clean: Trial) -> list[Mistake]:
    duplicate = verdict_of(trial.belief, trial.counts, clean.counts) == "duplicate"
    duplicate = duplicate or _repeated_before_it_stopped(trial, clean)
    found = [
        mistake
        for step, sends in steps_of(trial.records, trial.sends)
        for mistake in _in_step(step, sends, trial.missed, duplicate)
    ]
    if duplicate and not found:
        found.append(
            Mistake(
                "effect_outside_perform",
                f"the provider shows {shown(trial.counts)} where one run makes "
                f"{shown(clean.counts)}, and no send accounts for it: the handler, a check or a "
                "remembered function changes the provider each time that it runs. Move that call "
                "into an @effect, and send it with ctx.perform.",
            )
        )
    found += trial.guesses
    if "contradiction" in trial.action.alarms and any(
        it.detail.get("reason") == LATE_STEP for it in history_of(trial.action)
    ):
        found.append(Mistake("work_left_running", f"{LATE_STEP}. Await every step."))
    found += [_divergence(record.reason) for record in trial.records if record.diverged]
    if not found:
        found += [
            _several_matches(step)
            for record in trial.records
            for step in record.steps
            if step.matches > 1
        ]
    if not found:
        found += _in_clean_run(trial) if trial is clean else _in_ending(trial, clean)
    return list(dict.fromkeys(found))


def _repeated_before_it_stopped(trial: Trial, clean: Trial) -> bool:
    """A count that is no higher than once can hold one step twice and lack the steps after it."""
    reached = {sent.step for sent in trial.sends}
    left_out = [sent for sent in clean.sends if sent.step not in reached]
    if not left_out or not reached <= {sent.step for sent in clean.sends}:
        return False
    once = max(sum(left_out[0].before.values()), len(reached))  # That count may have lagged.
    return sum(trial.counts.values()) > once and any(sent.grew > 1 for sent in trial.sends)


def _several_matches(step: Step) -> Mistake:
    """The count cannot show it if the run with no fault makes as many."""
    return Mistake(
        "several_matches",
        f"the provider holds {step.matches} objects under the key of {step.name!r}, which raises "
        "the duplicate alarm. An effect must make one object, and its lookup return only that.",
    )


def _in_step(
    step: Step, sends: list[Sent], missed: dict[str, bool], duplicate: bool
) -> Iterator[Mistake]:
    name = repr(step.name)
    for sent in sends:
        if sent.left_work:
            yield Mistake(
                "work_left_running",
                f"{name} ended while a task or a thread that it started was running, so it cannot "
                "know the outcome. Wait for that work. Start a lasting task in a @resource.",
            )
        if sent.outcome == "returned" and not sent.interceptor.injected and (wrong := sent.misfit):
            yield _unfit(f"the result of {name} {wrong}")
        if sent.outcome == "refused" and sent.grew > 0:
            yield Mistake(
                "false_refusal",
                f"{name} raised {sent.error} after the provider had applied it. Raise NotApplied "
                "or Rejected only with proof; let a timeout, a reset or a 500 out as it is.",
            )
        elif duplicate and sent.grew > 1:
            yield Mistake(
                "hidden_retry",
                f"one send of {name} was applied {sent.grew} times. Switch off the retries in "
                "the effect and in its client.",
            )
    if sends and sends[0].key in missed:
        yield _lookup_mistake(step, later=missed[sends[0].key])
    elif duplicate and step.terms.key_window_ms and _applied_again(sends):
        yield Mistake(
            "key_ignored",
            f"{name} declares a key_window, but the provider applied a resend with the same "
            "key. Pass the key to the provider, or leave key_window out.",
        )
    elif step.matches and sends and all(it.outcome == "unsent" for it in sends):
        yield Mistake(
            "lookup_overmatches",
            f"the lookup of {name} found a match although nothing was sent. It must return only "
            "what the provider holds under this key.",
        )
    if step.open and UNFIT in step.last_error:
        yield _unfit(f"the lookup of {name} kept failing: {step.last_error}")
    elif step.open and step.last_error not in ("", NO_CONTROL_SHOWN):
        yield Mistake("lookup_fails", f"the lookup of {name} kept failing: {step.last_error}")


def _applied_again(sends: list[Sent]) -> bool:
    return any(again.grew > 0 for again in [it for it in sends if it.applied][1:])


def _lookup_mistake(step: Step, later: bool) -> Mistake:
    if later:
        return Mistake(
            "lookup_lags",
            f"the lookup of {step.name!r} showed an applied effect only after timeout and settle "
            f"({step.terms.settle_ms / 1000:g} s) had passed. Lengthen settle, or read from an "
            "endpoint that does not lag.",
        )
    return Mistake(
        "lookup_misses",
        f"the lookup of {step.name!r} did not find what the provider had applied. Send the key "
        "with the request, search by that field, and read every page.",
    )


def _unfit(what: str) -> Mistake:
    remedy = "The effect, its lookup and its callback must all give the declared type."
    return Mistake("result_unfit", f"{what}. {remedy}")


def _divergence(reason: str) -> Mistake:
    if "another request" in reason:
        return Mistake(
            "request_changes",
            f"{reason}. Get whatever varies, such as a time or a random id, from ctx.remember.",
        )
    if "result" in reason:
        return _unfit(reason)
    return Mistake(
        "steps_change",
        f"{reason}. Every run must perform the same steps; decide through ctx.remember.",
    )


def _in_clean_run(trial: Trial) -> Iterator[Mistake]:
    action, outcomes = trial.action, {sent.outcome for sent in trial.sends}
    gave_up = action.state is State.FAILED and action.reason.startswith("gave up")
    awaited = action.state is State.UNKNOWN and "accepted" in outcomes and "error" not in outcomes
    if gave_up or not (action.terminal or awaited):
        errors = [sent.error for sent in trial.sends if sent.error]
        untold = errors and errors[-1] not in action.reason
        cause = f" The last send raised {errors[-1]}." if untold else ""
        yield Mistake(
            "clean_run_fails",
            f"with no fault at all the action is {action.state}: {action.reason}.{cause}",
        )
    elif not trial.sends and not any(trial.counts.values()):
        yield Mistake(
            "nothing_sent",
            f"the action ended as {action.state} without a send, so there is nothing to drill. "
            f"Use a sample that reaches the provider. {action.reason}".rstrip(),
        )
    elif action.state is State.SUCCEEDED and action.applied and not any(trial.counts.values()):
        yield Mistake(
            "nothing_counted",
            "the action succeeded, but the provider shows nothing. Either the count (or the "
            "lookup) misses the effect, or the effect returns after a failure.",
        )
    elif awaited and not any(trial.counts.values()):
        yield Mistake(
            "nothing_counted",
            "the provider accepted the request, but shows nothing, so a duplicate would not show "
            "either. Give a count that sees accepted requests.",
        )
    elif not any(trial.counts.values()):
        cause = next((sent.error for sent in reversed(trial.sends) if sent.error), action.reason)
        yield Mistake(
            "nothing_counted",
            f"the action ended as {action.state} and the provider shows nothing, so there is "
            f"nothing to drill. Use a sample that it accepts, and a count that sees it. {cause}",
        )


def _in_ending(trial: Trial, clean: Trial) -> Iterator[Mistake]:
    action, expected = trial.action, clean.action
    if any(record.state is State.UNKNOWN for record in trial.records):
        return
    short = any(trial.counts.get(name, 0) < number for name, number in clean.counts.items())
    if action.state is State.SUCCEEDED and short:
        yield Mistake(
            "false_success",
            f"the action succeeded, but the provider shows {shown(trial.counts)} where one run "
            f"makes {shown(clean.counts)}. An effect may return only once it is applied: check "
            "the answer's status, and declare a result that only a success fits.",
        )
    elif not action.terminal or (expected.terminal and action.state is not expected.state):
        yield Mistake(
            "wrong_ending",
            f"the action is {action.state}, but {expected.state} without the fault: "
            f"{action.reason}",
        )
    elif trial.receipts != 1:
        yield Mistake("receipts", f"{trial.receipts} receipts were published. Report this bug.")


async def lookup_guesses(sent: Sent) -> list[Mistake]:
    """Try the lookup of an applied effect on failed and odd reads. It must raise, or find it."""
    lookup, counter = sent.effect._lookup, Interceptor()
    if lookup is None or not await _lookup_matches(sent, lookup, counter):
        return []
    trials = [
        (f"a read that raised {error.__name__}", _with_failing_read(lookup, error()), Interceptor())
        for error in CUTS.values()
    ]
    numbers = range(1, 1 + min(counter.requests, _MAX_REQUESTS))
    for number, answer in product(numbers, (SERVER_ERROR, ERROR_IN_200, SIGN_IN_PAGE)):
        what = f"{answer.description}, in answer to its request {number},"
        trials.append((what, lookup, Interceptor(answer, number)))
    for what, find, interceptor in trials:
        matches = await _lookup_matches(sent, find, interceptor)
        absent = matches == [] and sent.effect._terms.proves_absence
        if absent or MARK in repr(matches):
            taken_for = '"no match"' if absent else "a match"
            message = (
                f"the lookup of {sent.step!r} took {what} for {taken_for}. Check the status and "
                "the shape of every page, and raise on anything else."
            )
            return [Mistake("lookup_guesses", message)]
    return []


async def _lookup_matches(
    sent: Sent, find: Callable[..., Any], interceptor: Interceptor
) -> list[Any] | None:
    """None for what the sidecar would take as no evidence."""
    try:
        with intercepted_by(interceptor):
            found = await calls.read(find, sent.key, *sent.arguments, timeout_ms=ASK_TIMEOUT_MS)
    except Exception:
        return None
    if not isinstance(found, list | tuple):
        return None
    unfit = any(misfit(sent.effect, it, result_bytes(sent.effect, it)[0]) for it in found)
    return None if unfit else list(found)


def _with_failing_read(lookup: Callable[..., Any], error: OSError) -> Callable[..., Any]:
    """The lookup, with its first wait or its first socket read failing."""

    async def at_once() -> bool:
        return True

    async def awaited(*arguments: Any) -> Any:
        return await Cut(lookup(*arguments), at_once, error)

    def blocking(*arguments: Any) -> Any:
        with cut_in_thread(lambda: True, error):
            return lookup(*arguments)

    return awaited if is_async(lookup) else blocking
