"""What a starting handler does to its type's pinned rules: a new name, key or field names (R16).

All the names that a type has had share one `Naming`, so every process gives an event the same id,
whichever of them it comes under. An action keeps the type that its event named, and with it its
lane, so that a sidecar which knows only the old name goes on working.

Nothing is ever taken out of a lineage. A handler that no longer says `formerly` changes nothing,
and nor does an old release that starts again: both follow the store.
"""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import chain

from msgspec import json
from msgspec.structs import replace

from onceward.core import pauses
from onceward.core.identity import Former, KeyRule, digest
from onceward.core.naming import Naming, distinct
from onceward.errors import SetupError

Renames = tuple[dict[str, str], ...]
_NEARLY = 0.85
"""How alike a name and its misspelling are."""
_IMPORT_AGAIN = "import-again"
"""The reason of a pause that lasts until keys are imported again. Another may end before that."""


def declared(known: Mapping[str, Naming], handler: KeyRule) -> Naming:
    """The type's naming once this handler has started. Raises `SetupError` if it may not."""
    type, formerly = handler.type, handler.formerly
    rule = replace(handler, formerly=(), fields=None)
    # A former name that the store does not know is taken on trust, for an old pod or producer.
    known = {it.type: Naming(rule=_rule_of(it, rule)) for it in formerly if it.type} | dict(known)
    names = [it for it in (*[it.type for it in formerly], type) if it in known]
    if not names:
        known, names = {type: Naming(rule=rule)}, [type]
    stored = [*{known[it].types: known[it] for it in names}.values()]
    renamed = [*chain(*[it.renamed for it in stored]), *[it.renamed for it in formerly]]
    renames = distinct([it for it in renamed if it])
    rule = _renamed(rule, renames)
    lineages = [_with(it, renames) for it in stored]

    def is_declared(lineage: Naming) -> bool:
        said = [_rule_of(it, rule) for it in formerly if (it.type or type) in lineage.types]
        return lineage.rule.identity in [_renamed(it, renames).identity for it in (rule, *said)]

    own = next((it for it in lineages if type in it.types), None)
    if own and (lane := _renamed(known[type].rule, renames).lane) != rule.lane:
        raise SetupError(
            f"the handler of {type} has lane={rule.lane!r}, but its actions are stored under "
            f"lane={lane!r}. Restore the old rule, or rename the type and add "
            f'formerly=["{type}"]. Its unfinished actions are then left to the old sidecars.'
        )
    follows = own and not is_declared(own) and rule.identity in [it.identity for it in own.former]
    if own and follows:
        rule = replace(own.rule, type=type, lane=rule.lane)
    for lineage, as_stored in zip(lineages, stored, strict=True):
        if not is_declared(lineage):
            raise SetupError(_undeclared(handler, as_stored.rule, lineage is own))
        if lineage.rule.identity != rule.identity:
            _require_attributes(type, lineage.rule, rule)

    space = own.rules[-1].type if own else type
    if own and own.rule.identity != rule.identity:
        space = keyed_space(rule)
    naming = _merged(lineages, rule, space)
    _require_fields(handler, naming, is_latest=space.partition("#")[0] == type and not follows)
    return naming


def require_known(known: Mapping[str, Naming], handler: KeyRule, beside: Sequence[KeyRule]) -> None:
    """Refuse a former type that the store never had, if it could be meant for one that it has.

    A new namespace has no former types, and other sidecars have other handlers. So a stored type
    counts only if none `beside` this handler has it, and it has the item's key or nearly its name.
    """
    claimed = {it.type for it in beside} | {was.type for it in beside for was in it.formerly}
    renames = tuple([it.renamed for it in handler.formerly if it.renamed])
    for item in [it for it in handler.formerly if it.type and it.type not in known]:
        said = _renamed(_rule_of(item, handler), renames).identity
        if meant := [
            type
            for type, it in known.items()
            if claimed.isdisjoint(it.types)
            and (
                _renamed(it.rule, renames).identity == said
                or SequenceMatcher(None, type.lower(), item.type.lower()).ratio() >= _NEARLY
            )
        ]:
            raise SetupError(
                f"the handler of {handler.type} was formerly {item.type}, a type that this "
                f"namespace never had. If that should be {' or '.join(meant[:10])}, correct it, or "
                "a repeat would look like a new action. If not, take the name out of formerly."
            )


def keeping_keys(naming: Naming, halts: pauses.Halts) -> Naming:
    """Refuse a naming that would miss used keys, unless its sends wait for an import of them."""
    kept = tuple([it for it in naming.nameless if not naming.is_coarser_than(it)])
    paused = filter(None, [halts.pauses.get(pauses.target(type=it)) for it in naming.types])
    if kept != naming.nameless and not any(
        it.why == _IMPORT_AGAIN for first in paused for it in first.each
    ):
        type = naming.rule.type
        raise SetupError(
            f"{type} may have keys that were imported without a result, erased or kept past "
            "retention. Those cannot be found without their scope or by a coarser key, so a repeat "
            "would look like a new action. Keep the old rule, or run "
            f"`onceward pause --type {naming.types[0]} --why {_IMPORT_AGAIN}`, start with this "
            f"change, import all those keys with --type {type} and without any scope that is "
            "dropped, and only then resume."
        )
    return replace(naming, nameless=kept)


def is_behind(naming: Naming, handler: KeyRule) -> bool:
    """Whether this handler follows a key rule that came after its own."""
    return _renamed(handler, naming.renamed).identity != naming.rule.identity


def keyed_space(rule: KeyRule) -> str:
    """The space of a type whose key or scope has changed."""
    return f"{rule.type}#{digest(json.encode(rule.identity).decode())[:8]}"


def under_each_name(known: Mapping[str, Naming], naming: Naming) -> dict[str, Naming]:
    """The naming for each of the type's names, which differ only in lane and outline."""
    space, found = naming.rules[-1].type, {}
    for type in naming.types:
        own = known.get(type, naming)
        lane = _renamed(own.rule, _since(own, naming.renamed)).lane
        rule = replace(naming.rule, type=type, lane=lane)
        found[type] = replace(
            naming, rule=rule, outline=own.outline, space="" if space == type else space
        )
    return found | {naming.rule.type: naming}


def possible(handler: KeyRule) -> list[Naming]:
    """The namings that may have given an action its id, for a reader who has no store."""
    renames = tuple([it.renamed for it in handler.formerly if it.renamed])
    rules = [_renamed(_rule_of(it, handler), renames) for it in (Former(), *handler.formerly)]
    spaces = [it.type for it in rules]
    for rule in list(rules):
        if any(it.type == rule.type and it.identity != rule.identity for it in rules):
            rules, spaces = [*rules, rule], [*spaces, keyed_space(rule)]
    pairs = zip(rules, spaces, strict=True)
    return [Naming(rule=replace(it, type=space), renamed=renames) for it, space in pairs]


def _merged(lineages: list[Naming], rule: KeyRule, space: str) -> Naming:
    changed = [it.changed_to(rule, space) for it in lineages]
    types = distinct([*chain(*[it.types for it in lineages]), rule.type])
    if len(changed) == 1:
        return replace(changed[0], synonyms=types if len(types) > 1 else ())
    scoped = max([it.rule.scoped for it in changed if it.rule.scoped is not None], default=None)
    changed = [it.changed_to(replace(rule, scoped=scoped)) for it in changed]
    renamings = max(it.renamings for it in changed) + 1
    return replace(
        changed[0],
        synonyms=types,
        former=distinct([*chain(*[it.former for it in changed])]),
        nameless=distinct([*chain(*[it.nameless for it in changed])]),
        inherited=any(it.inherited for it in changed),
        low_until_ms=max(it.low_until_ms for it in changed),
        renamings=renamings,
        aliased=renamings - any(it.lacks_aliases for it in changed),
        validated=-1,
    )


def _rule_of(former: Former, rule: KeyRule) -> KeyRule:
    key = rule.key if former.key is None else former.key
    scope = rule.scope if former.scope is None else former.scope
    return replace(
        rule,
        type=former.type or rule.type,
        key=key,
        scope=scope,
        forms={field: form for field, form in rule.forms.items() if field in (*key, *scope)},
        scoped=True if scope or rule.ordered else None,
    )


def _since(naming: Naming, renames: Renames) -> Renames:
    return tuple([it for it in renames if it not in naming.renamed])


def _with(naming: Naming, renames: Renames) -> Naming:
    new = _since(naming, renames)
    former = tuple([_renamed(it, new) for it in naming.former])
    nameless = tuple([_renamed(it, new) for it in naming.nameless])
    rule = _renamed(naming.rule, new)
    return replace(naming, rule=rule, former=former, nameless=nameless, renamed=renames)


def _today(field: str, renames: Renames) -> str:
    for renamed in renames:
        outer, dot, inner = field.partition(".")
        field = renamed.get(field) or renamed.get(outer, outer) + dot + inner
    return field


def _renamed(rule: KeyRule, renames: Renames) -> KeyRule:
    def fields(names: tuple[str, ...], attribute: str) -> tuple[str, ...]:
        if not names and _today(attribute, renames) != attribute:
            names = (attribute,)
        return tuple([_today(it, renames) for it in names])

    return replace(
        rule,
        key=fields(rule.key, "actionkey"),
        scope=fields(rule.scope, "" if rule.scoped is False else "actionscope"),
        lane=_today(rule.lane, renames),
        forms={_today(field, renames): form for field, form in rule.forms.items()},
    )


def _undeclared(handler: KeyRule, stored: KeyRule, is_own: bool) -> str:
    item: dict[str, object] = {} if is_own else {"type": stored.type}
    for part in ("key", "scope"):
        if (fields := getattr(stored, part)) != getattr(handler, part):
            item[part] = fields[0] if len(fields) == 1 else fields
    line = json.format(json.encode([item]), indent=0).decode()
    return (
        f"the handler of {handler.type} has key={list(handler.key)}, scope={list(handler.scope)}, "
        f"but actions of {stored.type} are stored under key={list(stored.key)}, "
        f"scope={list(stored.scope)}. A repeat would look like a new action, so restore the old "
        f"rule, or keep its keys used by adding formerly={line}"
    )


def _require_attributes(type: str, old: KeyRule, new: KeyRule) -> None:
    """Refuse to replace a key or scope attribute by a field, since new events would lack it."""
    lost = {
        "actionkey": not old.key and new.key and old.consequence == "high",
        "actionscope": not old.scope and new.scope and old.scoped,
    }
    for attribute in filter(lost.get, lost):
        raise SetupError(_cannot_work_out(type, attribute, "came from the event's attribute"))


def _require_fields(handler: KeyRule, naming: Naming, is_latest: bool) -> None:
    """Refuse a payload that lacks a former rule's fields, unless it is an old release's."""
    today: dict[str, str] = {}
    for field in handler.fields or (*handler.key, *handler.scope):
        if (other := today.setdefault(_today(field, naming.renamed), field)) != field:
            raise SetupError(
                f"the payload of {handler.type} has {other!r} and {field!r}, which were one field "
                "before a renaming. An old event would be misread, so give the new field another "
                "name."
            )
    for rule in naming.former if is_latest and handler.fields is not None else ():
        for field in rule.lacking(today):
            if field.partition(".")[0] not in today:
                raise SetupError(_cannot_work_out(handler.type, field, "came from the field"))


def _cannot_work_out(type: str, source: str, how: str) -> str:
    return (
        f"the former key or scope of {type} {how} {source!r}, and cannot be worked out from its "
        "payload, so a repeat would look like a new action. Keep what named it, or if a field has "
        f'the same value, add "renamed": {{"{source}": "THAT_FIELD"}} to the item in formerly.'
    )
