from typing import Any

import click
import msgspec

from onceward.app.backend import Backend
from onceward.cli.actions import named_action, naming_an_action, on_backend
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core.history import history_of
from onceward.core.narration import narrate
from onceward.core.record import Record
from onceward.core.times import iso
from onceward.core.view import ActionView, view_of


@click.command("show")
@naming_an_action
@json_option
@on_backend
async def command(backend: Backend, as_json: bool, **name: Any) -> None:
    """Show where an action stands, and its history in plain words.

    ACTION is an action's id, or the external key of one of its effects.
    """
    record = await named_action(backend, **name)
    view, history = view_of(record, backend.engine.policy), history_of(record)
    if as_json:
        fields = msgspec.json.decode(msgspec.json.encode(view), type=dict[str, msgspec.Raw])
        entries = [msgspec.structs.asdict(it) | {"text": narrate(it)} for it in history]
        print_json({**fields, "history": entries})
        return
    for label, text in _facts(view, record):
        if text:
            say(f"{label:<10}{text}")
    if view.effects:
        say()
        rows = [(it.step, it.state, it.sends, it.provider, it.key) for it in view.effects]
        print_table(["step", "state", "sends", "provider", "external key"], rows)
    if history:
        say()
        rows_ = [(iso(entry.at_ms), entry.where, narrate(entry)) for entry in history]
        print_table(["time", "where", "what happened"], rows_)


def _facts(view: ActionView, record: Record) -> list[tuple[str, str]]:
    told, step = view.explanation, record.open_step
    facts = [
        ("Action", view.id if view.retired else f"{view.id} (revision {view.revision})"),
        ("Type", view.type),
        ("Key", view.key),
        ("Scope", view.scope),
        ("State", f"{view.state}. {told.summary}"),
        ("Result", bytes(view.result).decode()),
        ("Owner", "" if told.owner == "nobody" else told.owner),
        ("Needed", told.next),
        ("Alarms", ", ".join(view.alarms)),
        ("Belief", view.belief),
        ("Released", told.released_by),
    ]
    if told.approval:
        facts.append(("Approve", f"{told.approval.summary} (digest {told.approval.digest})"))
    if (it := told.look_up) and step:
        facts += [
            ("Request", step.request.decode()),
            ("Sent", f"{', '.join(it.sent_at)} (the last is send {it.last_send})"),
            ("Quiet at", f"{it.quiet_at}; finding nothing before then proves nothing"),
            ("Lookup", it.last_error),
        ]
    return facts + [("Related", f"{link.relation} {link.id}") for link in view.links]
