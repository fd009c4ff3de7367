"""The period that a report covers, and times as people and providers write them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from dateutil import parser
from msgspec import Struct

from onceward.core.text import iso
from onceward.errors import BadInput

DAY_MS = 86_400_000
FOREVER_MS = 2**47

_NUMBER = re.compile(r"\d+(\.\d+)?")
_NUMERIC_DATE = re.compile(r"(?<![\d./:-])(\d\d?)([./-])(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)


class Period(Struct, frozen=True):
    since_ms: int = 0
    until_ms: int = FOREVER_MS
    """The first moment that is not in it."""

    @classmethod
    def read(cls, since: str | None, until: str | None, zone: tzinfo = UTC) -> "Period":
        """A date stands for its whole day, at either end."""
        period = cls(
            _edge_ms(since, zone, 0) if since else 0,
            _edge_ms(until, zone, 1) if until else FOREVER_MS,
        )
        if period.since_ms >= period.until_ms:
            raise BadInput("refused", "the period must begin before it ends")
        return period

    def __str__(self) -> str:
        since = f"from {iso(self.since_ms)}" if self.since_ms else ""
        until = f"until {iso(self.until_ms)}" if self.until_ms < FOREVER_MS else ""
        return f"{since} {until}".strip() or "all time"

    @property
    def edges_ms(self) -> tuple[int, int] | None:
        """None for all time."""
        return None if self == Period() else (self.since_ms, self.until_ms)

    def holds(self, first_ms: int, last_ms: int) -> bool:
        return self.since_ms <= first_ms and last_ms < self.until_ms


def _edge_ms(text: str, zone: tzinfo, days: int) -> int:
    try:
        moment = datetime.fromisoformat(text := text.strip().upper())
        moment += timedelta(days if len(text) <= len("2026-01-31") else 0)
        return min(max(0, _ms(moment.replace(tzinfo=moment.tzinfo or zone))), FOREVER_MS)
    except (ValueError, OverflowError):
        reason = f"{text[:60]!r} is not like 2026-01-31 or 2026-01-31T09:30:00Z"
        raise BadInput("refused", reason) from None


def _ms(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


class Times:
    """Reads one column. Each of its cells goes to `notice` before any goes to `span`."""

    def __init__(self, column: str, zone: tzinfo | None, order: str | None) -> None:
        self._zone = zone or (UTC if re.search(r"(\b|_)(utc|gmt)\b(?! ?[+-])", column) else None)
        self._given = order
        self._orders = {order} if order else {"dmy", "mdy"}

    def notice(self, text: str) -> None:
        """One date such as 31/01/2026 tells the order of them all."""
        if not self._given and (date := _NUMERIC_DATE.search(text)):
            first, second = int(date[1]), int(date[3])
            self._orders -= {"mdy"} if first > 12 else {"dmy"} if second > 12 else set()

    def span(self, text: str) -> tuple[int, int]:
        """The first and the last millisecond that it can mean, since exports cut times short."""
        try:
            start = self._moment(text)
            if not 1990 < start.year < 3000:
                raise ValueError
        except (ValueError, ArithmeticError):
            raise BadInput("invalid_payload", f"{text[:60]!r} is not a date or a time") from None
        if not (zone := start.tzinfo or self._zone):
            raise BadInput("invalid_payload", f"{text[:60]!r} has no offset; pass --timezone")
        seconds = 1 if start.second or start.microsecond else 60
        end = start + timedelta(seconds=seconds if start.time() != start.min.time() else 86400)
        # When clocks go back, one hour comes twice.
        return _ms(start.replace(tzinfo=zone)), _ms(end.replace(tzinfo=zone, fold=1)) - 1

    def _moment(self, text: str) -> datetime:
        if _NUMBER.fullmatch(text) and len(text.partition(".")[0]) != len("20260131"):
            number = float(text)
            if number < 100_000:
                return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86400))
            return datetime.fromtimestamp(number / 1000 if number > 1e11 else number, UTC)
        if date := _NUMERIC_DATE.search(text):
            text = text.replace(date[0], self._in_iso_order(date), 1)
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            # The library reads GMT+1 as POSIX does, an hour behind. A name such as CST is no zone.
            text = re.sub(r"(GMT|UTC) ?(?=[+-])", "", text)
            one, other = [
                parser.parse(text, default=datetime(1, n, n), tzinfos=lambda _name, offset: offset)
                for n in (1, 2)
            ]
            if one != other:  # It lacks the day or the month.
                raise
            return one

    def _in_iso_order(self, date: re.Match[str]) -> str:
        readings = {
            tuple(date[(1, 3, 4)[order.index(part)]].zfill(2) for part in "ymd")
            for order in self._orders
        }
        if len(readings) != 1 or (len(date[4]) == 2 and not self._given):
            reason = f"the order of day, month and year in {date[0]} is unclear; pass --date-order"
            raise BadInput("invalid_payload", reason)
        year, month, day = readings.pop()
        return f"{year if len(year) == 4 else '20' + year}-{month}-{day}"
