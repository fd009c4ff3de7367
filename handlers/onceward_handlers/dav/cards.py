"""The fields of a contact within a vCard, beside whatever else people keep there."""

from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256

from onceward_handlers.dav import lines

_PROPERTIES = {"name": "FN", "email": "EMAIL", "phone": "TEL", "organization": "ORG"}
_KEPT_KEYS = 20


def uid_of(contact: str) -> str:
    return sha256(contact.encode()).hexdigest()[:32]


class Card:
    def __init__(self, content: list[str]) -> None:
        if not content or content[-1].strip().upper() != "END:VCARD":
            raise ValueError("the server sent something that is no vCard")
        self.lines = list(content)

    @classmethod
    def new(cls, uid: str) -> "Card":
        return cls(["BEGIN:VCARD", "VERSION:3.0", f"UID:{uid}", "END:VCARD"])

    def first(self, name: str) -> str | None:
        return next(iter(lines.values(self.lines, name)), None)

    @property
    def fields(self) -> dict[str, str]:
        return {field: it for field, name in _PROPERTIES.items() if (it := self.first(name))}

    @property
    def keys(self) -> list[str]:
        """The external keys of the latest saves, which is how a lookup finds one."""
        return (self.first("X-ONCEWARD-KEYS") or "").split()

    @property
    def mapping(self) -> str | None:
        return self.first("X-ONCEWARD-MAPPING")

    @property
    def as_of(self) -> datetime | None:
        text = self.first("X-ONCEWARD-AS-OF")
        return datetime.fromisoformat(text) if text else None

    @property
    def untouched(self) -> list[str]:
        """The fields that still hold what a save put there."""
        marks = (self.first("X-ONCEWARD-WROTE") or "").split()
        return [field for field, value in self.fields.items() if _mark(field, value) in marks]

    def save(
        self, key: str, fields: Mapping[str, str], mapping: str, as_of: datetime | None
    ) -> None:
        ours = {*self.untouched, *fields}
        if fields["name"] != self.fields.get("name"):
            self._set("N", f"{lines.escape(fields['name'])};;;;")
        for field, value in fields.items():
            if value != self.fields.get(field):  # An equal line keeps its parameters.
                self._set(_PROPERTIES[field], lines.escape(value))
        marks = (_mark(field, value) for field, value in self.fields.items() if field in ours)
        self._set("X-ONCEWARD-WROTE", " ".join(marks))
        self._set("X-ONCEWARD-KEYS", " ".join([*self.keys, key][-_KEPT_KEYS:]))
        self._set("X-ONCEWARD-MAPPING", mapping)
        if as_of:
            self._set("X-ONCEWARD-AS-OF", as_of.isoformat())

    def _set(self, name: str, value: str) -> None:
        """Replace the first such property. A second address or number stays."""
        for index, line in enumerate(self.lines):
            if lines.name_of(line) == name:
                self.lines[index] = f"{name}:{value}"
                return
        self.lines.insert(-1, f"{name}:{value}")


def _mark(field: str, value: str) -> str:
    return f"{field}-{sha256(value.encode()).hexdigest()[:16]}"
