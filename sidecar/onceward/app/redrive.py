"""Giving a dead letter another try, with its original bytes."""

from msgspec.structs import replace

from onceward.app.backend import Backend, load_catalog
from onceward.app.inlet import open_inlet
from onceward.core.rules.operator import Decision, require_author
from onceward.errors import BadInput
from onceward.transport.cloudevents import decode
from onceward.transport.message import DeadLetter


async def redrive(backend: Backend, letter_id: str, decision: Decision) -> None:
    """It goes back to the topic that it came from, and so gains no authority on the way."""
    require_author(decision)
    settings = backend.settings
    letter = await backend.dead.get(letter_id)
    if letter is None:
        raise BadInput("not_found", f"there is no dead letter {letter_id[:80]}")
    if letter.redriven:
        raise BadInput("conflict", f"the dead letter {letter_id} was already redriven")

    async def mark() -> None:
        await backend.dead.mark_redriven(letter_id, by=decision.by, why=decision.why)

    if not settings.embedded:
        if letter.message.topic not in (settings.topics.actions, settings.topics.control):
            raise BadInput("refused", f"the dead letter {letter_id} is from another topic")
        async with open_inlet(settings) as put:
            await put([letter.message])
        await mark()
        return

    _require_handler(backend, letter)
    async with open_inlet(settings, backend) as put:
        # A letter that fails again is the same letter, so it is marked only after it got in.
        if refused := await put([replace(letter.message, timestamp_ms=None)]):
            raise BadInput(refused[0].code, f"it was refused again: {refused[0].reason}")
    await mark()


def _require_handler(backend: Backend, letter: DeadLetter) -> None:
    """Only the handler can run its own validators, and a bad payload would use up its key."""
    if letter.code not in ("invalid_payload", "unknown_type"):
        return
    type = decode(letter.message).type
    if not type.startswith("onceward.") and type not in load_catalog(backend.settings).handlers:
        raise BadInput("refused", f"pass --handlers for {type[:200]}, so its payload is checked")
