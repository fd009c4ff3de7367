"""The fields of a contact within a vCard, beside whatever else people keep there.

A save changes only lines that an earlier save added. It knows them by marks, which are hashes of
their values: X-ONCEWARD-WROTE marks what was last saved for each field, and X-ONCEWARD-FOUND marks
those of these values that a person had put on the card first.
"""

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
    def uid(self) -> str:
        return (self.first("UID") or "").removeprefix("urn:uuid:")

    @property
    def fields(self) -> dict[str, str]:
        """Each field's saved value, or else the first that the card has."""
        firsts = {field: it for field, name in _PROPERTIES.items() if (it := self.first(name))}
        return firsts | self.untouched

    @property
    def keys(self) -> list[str]:
        """The external keys of the latest saves, which is how a lookup finds one."""
        return self._words("X-ONCEWARD-KEYS")

    @property
    def mapping(self) -> str | None:
        return self.first("X-ONCEWARD-MAPPING")

    @property
    def as_of(self) -> datetime | None:
        text = self.first("X-ONCEWARD-AS-OF")
        return datetime.fromisoformat(text) if text else None

    @property
    def untouched(self) -> dict[str, str]:
        """The fields that still hold what a save gave."""
        return self._marked("X-ONCEWARD-WROTE")

    def save(
        self, key: str, fields: Mapping[str, str], mapping: str, as_of: datetime | None
    ) -> None:
        saved, found = self.untouched, self._marked("X-ONCEWARD-FOUND")
        for field, value in fields.items():
            if value == saved.get(field):
                continue
            name, ours = _PROPERTIES[field], None if found.pop(field, None) else saved.get(field)
            if value in lines.values(self.lines, name):
                found[field] = value
                if ours:
                    del self.lines[self._index(name, ours)]
            elif field == "name":
                self._rename(ours, value)
            else:
                self._replace(name, ours, lines.escape(value))
        self._set("X-ONCEWARD-WROTE", _marks({**saved, **fields}))
        self._set("X-ONCEWARD-FOUND", _marks(found))
        self._set("X-ONCEWARD-KEYS", " ".join([*self.keys, key][-_KEPT_KEYS:]))
        self._set("X-ONCEWARD-MAPPING", mapping)
        if as_of:
            self._set("X-ONCEWARD-AS-OF", as_of.isoformat())

    def _rename(self, ours: str | None, new: str) -> None:
        """A card has one name, so one that a person gave it is kept as a nickname."""
        shown, parts = self.first("FN"), self.first("N")
        if shown and shown != ours and shown not in lines.values(self.lines, "NICKNAME"):
            self._replace("NICKNAME", None, lines.escape(shown))
        self._replace("FN", shown, lines.escape(new))
        whole = (parts or "").removesuffix(";;;;")
        if not whole or _mark("name", whole) in self._words("X-ONCEWARD-WROTE"):
            self._replace("N", parts, f"{lines.escape(new)};;;;")

    def _words(self, name: str) -> list[str]:
        return (self.first(name) or "").split()

    def _marked(self, by: str) -> dict[str, str]:
        marks = self._words(by)
        return {
            field: value
            for field, name in _PROPERTIES.items()
            for value in lines.values(self.lines, name)
            if _mark(field, value) in marks
        }

    def _index(self, name: str, value: str) -> int:
        """Of lines with the same value, a save's is the one with the fewest parameters."""
        alike = [line for line in self.lines if lines.values([line], name) == [value]]
        return self.lines.index(min(alike, key=len))

    def _replace(self, name: str, old: str | None, escaped: str) -> None:
        """The line keeps any label that a person gave it. Without `old`, a line is added."""
        if old is None:
            self.lines.insert(-1, f"{name}:{escaped}")
        else:
            index = self._index(name, old)
            self.lines[index] = lines.head_of(self.lines[index]) + escaped

    def _set(self, name: str, value: str) -> None:
        """For Onceward's own properties."""
        self.lines = [line for line in self.lines if lines.name_of(line) != name]
        if value:
            self.lines.insert(-1, f"{name}:{value}")


def _marks(fields: Mapping[str, str]) -> str:
    return " ".join(_mark(field, value) for field, value in fields.items())


def _mark(field: str, value: str) -> str:
    return f"{field}-{sha256(value.encode()).hexdigest()[:16]}"
