"""Booking an event in a CalDAV calendar, at an address made from the external key."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from onceward import Handler, effect
from onceward_handlers.common.config import Closed, Line, Moment, Reference, Text
from onceward_handlers.common.outcomes import Ambiguous
from onceward_handlers.dav import lines
from onceward_handlers.dav.collection import (
    CALENDAR,
    Collection,
    Settings,
    require_stored,
    uid_is_taken,
)


class Event(Closed):
    reference: Reference
    summary: Line = Field(min_length=1, max_length=500)
    start: Moment
    end: Moment
    description: Text = Field(default="", max_length=20_000)
    location: Line = Field(default="", max_length=500)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if (self.end - self.start).total_seconds() < 1:
            raise ValueError("end must be after start")
        return self


class Booked(BaseModel):
    uid: str


def build(section: Any) -> Iterator[Handler]:
    config = Settings.model_validate(section)
    calendar = Collection(config, config.timeout, CALENDAR)

    # No key window: If-None-Match stops no second event where the server chooses the address.
    @effect(provider="calendar", timeout=config.timeout, settle=config.settle)
    async def booking(key: str, event: Event) -> Booked | None:
        """Put one event in the calendar."""
        answer = await calendar.put(key, _content(key, event))
        if not uid_is_taken(answer):  # Only this booking has that UID.
            await require_stored(answer, lambda: find(key, event), conflict="ambiguous")
        return Booked(uid=key)

    @booking.lookup
    async def find(key: str, event: Event) -> list[Booked]:
        items = await calendar.find(key)
        if not all(lines.holds(item.lines, "UID", key) for item in items):
            raise Ambiguous("something other than this event is at its address")
        return [Booked(uid=key) for _ in items]

    yield config.declare("calendar.event.book", booking, Event, uses=[calendar.web.client])


def _content(key: str, event: Event) -> list[str]:
    texts = {"SUMMARY": event.summary, "DESCRIPTION": event.description, "LOCATION": event.location}
    return [
        "BEGIN:VCALENDAR",
        "VERSION:2.0",
        "PRODID:-//Onceward//calendar//EN",
        "BEGIN:VEVENT",
        f"UID:{key}",
        f"DTSTAMP:{lines.moment(datetime.now(UTC))}",
        f"DTSTART:{lines.moment(event.start)}",
        f"DTEND:{lines.moment(event.end)}",
        *(f"{name}:{lines.escape(text)}" for name, text in texts.items() if text),
        "END:VEVENT",
        "END:VCALENDAR",
    ]
