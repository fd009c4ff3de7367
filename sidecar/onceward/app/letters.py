"""Dead letters for people: what each is about, and redriving or dismissing it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from onceward.app.backend import Backend, load_catalog
from onceward.app.inlet import open_inlet
from onceward.core import jsonvalue
from onceward.core.change import clip
from onceward.core.identity import action_of, fields_text, key_text
from onceward.core.naming import Naming
from onceward.core.nearmiss import RESPELLINGS
from onceward.core.record import Record
from onceward.core.rules.operator import Decision, require_author
from onceward.errors import BadInput, SetupError, Unavailable, before_writing
from onceward.runtime.paging import MAX_EXAMINED, load_named
from onceward.store.protocol import Limit
from onceward.transport.cloudevents import decode
from onceward.transport.message import (
    REDRIVEN_FROM,
    DeadLetter,
    DeadLetters,
    Event,
    Mark,
    MarkKind,
    Message,
    is_full,
)

_PAGE = 200
_AT_ONCE = 50
_WAIT_S, _WORK_S, _HOLD_S = 20, 35, 60
"""For the lock on a letter: the longest wait for it, the longest use, and when it lapses."""
_POLL_S = 0.05
_SEARCH_S = 3
_PREVIEW_CHARS = 120


class Described(Struct):
    """A letter, with as much of its action's name as can be read from it."""

    letter: DeadLetter
    event: Event | None = None
    """None if its bytes are no event."""
    type: str = ""
    key: str = ""
    scope: str = ""
    ids: tuple[str, ...] = ()
    """Under which its action may be stored."""
    unserved: bool = False
    """No handler was ever deployed for its type."""

    @property
    def label(self) -> str:
        """Its key. Where it has none, as under an unknown type, the start of its payload."""
        if self.key:
            return self.key
        raw = jsonvalue.dumps(self.event.data) if self.event else self.letter.message.value
        return (raw or b"(empty)")[:_PREVIEW_CHARS].decode(errors="replace")


async def describe(backend: Backend, letters: Sequence[DeadLetter]) -> list[Described]:
    namings = await backend.engine.key_rules.namings() if letters else {}
    return [_describe(backend.settings.namespace, namings, it) for it in letters]


def _describe(namespace: str, namings: Mapping[str, Naming], letter: DeadLetter) -> Described:
    it = Described(letter)
    with suppress(BadInput):  # Whatever was read before the fault is kept.
        it.event = event = decode(letter.message)
        it.type, given = event.type, event.attributes
        it.key, it.scope = given.get("actionkey", ""), given.get("actionscope", "")
        if event.type.startswith("onceward.") and isinstance(data := event.data, dict):
            it.key = key_text(data.get("key", data.get("incident")), "the key")
            it.scope = key_text(data["scope"], "the scope") if data.get("scope") else ""
            if naming := namings.get(str(data.get("type"))):
                names = naming.of_key(namespace, data.get("key"), data.get("scope"))
                it.ids = names.ids or (names.current.id,)
            elif id := action_of(it.key):
                it.ids = (id,)
        elif naming := namings.get(event.type):
            if naming.rule.key:
                it.key = fields_text(naming.in_todays_fields(event.data), naming.rule.key, "key")
            names = naming.of_event(namespace, event.data, given, event.source, event.id)
            it.key, it.scope = names.current.key, names.current.scope
            it.ids = names.ids or (names.current.id,)
        else:
            it.unserved = not event.type.startswith("onceward.")
    return it


async def actions_of(backend: Backend, letters: Sequence[Described]) -> dict[str, Record]:
    """By a letter's id, the stored action that it names."""
    found = await load_named(backend.engine.store, [id for it in letters for id in it.ids])
    return {it.letter.id: found[id] for it in letters for id in it.ids[::-1] if id in found}


async def pages(
    dead: DeadLetters, *, after: str | None = None, marked: bool = False
) -> AsyncIterator[list[DeadLetter]]:
    while page := await dead.page(after=after, limit=_PAGE, marked=marked):
        yield page
        if not is_full(page, _PAGE):
            return
        after = page[-1].id


async def with_key(backend: Backend, *texts: str, limit: int = 5) -> list[Described]:
    """The letters that have one of these texts as their key, scope or action's id, in any case.

    Without a key, any value of the payload counts. The oldest `MAX_EXAMINED` that wait are read.
    """
    wanted, found, read = {it.casefold() for it in texts if it}, list[Described](), 0
    async for page in pages(backend.dead):
        for it in await describe(backend, page):
            loose = jsonvalue.texts_in(it.event.data) if it.event and not it.key else ()
            if any(name.casefold() in wanted for name in (it.key, it.scope, *it.ids, *loose)):
                found.append(it)
        if len(found) >= limit or (read := read + len(page)) >= MAX_EXAMINED:
            break
    return found[:limit]


async def letters_named(backend: Backend, text: str) -> tuple[list[Described], str]:
    """For a search that found no action: the letters, and a sentence on how that went."""
    if not text:
        return [], ""
    try:
        async with asyncio.timeout(_SEARCH_S):
            found = await with_key(backend, text, *[respell(text) for respell in RESPELLINGS])
    except (Unavailable, SetupError, TimeoutError) as error:
        return [], f"The dead letters were not searched: {str(error) or 'they took too long'}"
    if found:
        return found, "An event with this name was refused, and is a dead letter."
    return [], f"No dead letter has that name, among the oldest {MAX_EXAMINED:,} that wait."


async def refused_again(dead: DeadLetters, letter: DeadLetter) -> DeadLetter | None:
    """The letter that a redrive has become, if it is among the `MAX_EXAMINED` that follow."""
    old, read = letter.message, 0
    async for page in pages(dead, after=letter.id, marked=True):
        for it in page:
            same = it.message.value == old.value and {*old.headers} <= {*it.message.headers}
            if same and letter.mark and it.at_ms >= letter.mark.at_ms:
                return it
        if (read := read + len(page)) >= MAX_EXAMINED:
            break
    return None


async def decide(
    backend: Backend, ids: Sequence[str], kind: MarkKind, decision: Decision
) -> AsyncIterator[tuple[str, BadInput | None]]:
    """Redrive or dismiss each letter, and yield its id with its refusal, if any.

    A repeat of a stored decision changes nothing, and is not refused. A letter is marked only
    after its delivery, so a crash between the two leaves it to be redriven again.
    """
    require_author(decision)
    ids = list(dict.fromkeys(ids))
    has_begun = False
    for at in range(0, len(ids), _AT_ONCE):
        with before_writing(lambda: has_begun):  # noqa: B023
            async with _locked(backend, some := ids[at : at + _AT_ONCE]):
                mark = Mark(kind, decision.by, clip(decision.why), backend.engine.clock.now_ms())
                found, has_begun = await backend.dead.get(some), True
                refusals = await _decide(backend, some, {it.id: it for it in found}, mark)
        for id in some:
            yield id, refusals.get(id)


async def _decide(
    backend: Backend, ids: Sequence[str], found: dict[str, DeadLetter], mark: Mark
) -> dict[str, BadInput]:
    refusals, chosen = {}, []
    for id in ids:
        if id not in found:
            refusals[id] = BadInput("not_found", f"there is no dead letter {id[:80]}")
        elif (old := found[id].mark) is None or (old.kind, mark.kind) == ("dismissed", "redriven"):
            chosen.append(found[id])
        elif replace(old, at_ms=mark.at_ms) != mark:
            reason = f"the dead letter {id} was already {old.kind} by {old.by}: {old.why}"
            refusals[id] = BadInput("conflict", reason)
    if mark.kind == "dismissed":
        await backend.dead.mark([it.id for it in chosen], mark)
    elif chosen:
        refusals |= await _redrive(backend, chosen, mark)
    return refusals


async def _redrive(backend: Backend, letters: list[DeadLetter], mark: Mark) -> dict[str, BadInput]:
    refusals, delivered = {}, []
    try:
        async with open_inlet(backend.settings, backend) as put:
            for letter in letters:
                try:
                    if refused := await put([_message(backend, letter)]):
                        reason = f"it was refused again: {refused[0].reason}"
                        raise BadInput(refused[0].code, reason)
                    delivered.append(letter.id)
                except BadInput as refusal:
                    refusals[letter.id] = refusal
    finally:
        await backend.dead.mark(delivered, mark)
    return refusals


def _message(backend: Backend, letter: DeadLetter) -> Message:
    """It goes to a topic that gives it no more authority than it had."""
    settings, message = backend.settings, letter.message
    if letter.code == "too_old" and not decode(message).time_ms:
        # Only its record said how old it is, and a new record would make it look new.
        raise BadInput(letter.code, letter.reason)
    if settings.embedded:
        _require_handler(backend, letter)
        return replace(message, timestamp_ms=None)
    from onceward.transport.kafka.consumer import as_event

    if intake := settings.kafka_intake.get(message.topic):  # Its other readers have had it.
        message = as_event(message, intake.type) if intake.type else message
        headers = (*message.headers, (REDRIVEN_FROM, message.topic.encode()))
        message = replace(message, topic=settings.topics.actions, headers=headers)
    if message.topic not in settings.input_topics:
        raise BadInput("refused", f"the dead letter {letter.id} is from another topic")
    return message


def _require_handler(backend: Backend, letter: DeadLetter) -> None:
    """Only the handler can run its own validators, and a bad payload would use up its key."""
    if letter.code not in ("invalid_payload", "unknown_type"):
        return
    type = decode(letter.message).type
    if not type.startswith("onceward.") and not load_catalog(backend.settings).handler_of([type]):
        raise BadInput("refused", f"pass --handlers for {type[:200]}, so its payload is checked")


@asynccontextmanager
async def _locked(backend: Backend, ids: Sequence[str]) -> AsyncIterator[None]:
    """Neither a topic nor a file can compare and set, so the store's permits serve as locks."""
    store, holder = backend.engine.store, secrets.token_hex(8)
    limits = [Limit(f"letter:{id[:80]!a}", concurrency=1) for id in ids]
    until = backend.engine.clock.monotonic() + _WAIT_S
    while await store.take_permit(holder, limits, _HOLD_S * 1000):
        if backend.engine.clock.monotonic() > until:
            raise Unavailable("another decision on this dead letter is under way; try again")
        await asyncio.sleep(_POLL_S)
    try:
        async with asyncio.timeout(_WORK_S):
            yield
    except TimeoutError:
        raise Unavailable(f"the dead letters gave no answer in {_WORK_S} seconds") from None
    finally:
        with suppress(Unavailable):  # It lapses.
            await store.return_permit(holder, limits)
