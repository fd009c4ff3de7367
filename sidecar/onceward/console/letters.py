"""The pages of dead letters, and the forms that redrive or dismiss them."""

from starlette.responses import Response

from onceward.app import letters
from onceward.console.visit import PAGE, Visit
from onceward.errors import BadInput
from onceward.transport.message import MarkKind, is_full

_VERBS: dict[str, MarkKind] = {"redrive": "redriven", "dismiss": "dismissed"}


async def listing(visit: Visit) -> Response:
    visit.caller.require_every_type("a dead letter")
    found = await visit.backend.dead.page(
        after=visit.asked("cursor") or None, limit=PAGE + 1, marked=bool(visit.asked("all"))
    )
    cursor = found[:PAGE][-1].id if is_full(found, PAGE + 1) else ""
    described = await letters.describe(visit.backend, found[:PAGE])
    actions = await letters.actions_of(visit.backend, described)
    return visit.page("letters", letters=described, actions=actions, cursor=cursor)


async def show(visit: Visit) -> Response:
    visit.caller.require_every_type("a dead letter")
    if visit.request.path_params["id"] in _VERBS:  # The address of the list's form.
        return visit.redirect(visit.form_page)
    backend = visit.backend
    found = await letters.describe(
        backend, await backend.dead.get([visit.request.path_params["id"]])
    )
    if not found:
        raise BadInput("not_found", "no dead letter has that id; take one from the list")
    letter = found[0].letter
    redriven = letter.mark and letter.mark.kind == "redriven"
    return visit.page(
        "letter",
        it=found[0],
        action=(await letters.actions_of(backend, found)).get(letter.id),
        again=await letters.refused_again(backend.dead, letter) if redriven else None,
    )


async def decide(visit: Visit) -> Response:
    """On the letter that the path names, or else on those that are ticked."""
    visit.caller.require("operate")
    visit.caller.require_every_type("a dead letter")
    named = visit.request.path_params
    if (kind := _VERBS.get(named["verb"])) is None:
        raise BadInput("not_found", f"the decisions are {', '.join(_VERBS)}")
    ids = [named["id"]] if "id" in named else [*dict.fromkeys(visit.form.getlist("letter"))]
    if not 1 <= len(ids) <= PAGE:
        raise BadInput("invalid_payload", f"tick from 1 to {PAGE} letters")
    outcomes = letters.decide(visit.backend, ids, kind, visit.decision())
    if refused := [it async for _, it in outcomes if it]:
        tally = f"{len(ids) - len(refused)} of {len(ids)} were {kind}, and " if ids[1:] else ""
        raise BadInput(
            "conflict" if tally else refused[0].code, tally + "; ".join(map(str, refused[:3]))
        )
    return visit.done() if "id" in named else visit.done(**{kind: len(ids)})
