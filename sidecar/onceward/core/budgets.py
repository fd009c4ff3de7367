"""What is stored about budgets. `core/rules/budgets.py` tells how it all works."""

from collections.abc import Iterable
from decimal import Context, Decimal
from functools import reduce

from msgspec import Struct

from onceward.core.identity import digest

FOR_EVER_MS = 2**46
"""The window of a budget that has no `per`."""
MAX_DIGITS = 30
"""The digits that an amount can have on each side of the point."""
_EXACT = Context(prec=4 * MAX_DIGITS)

Ticket = tuple[int, int, str]
"""Names a reservation. A worker's is its fence, (epoch, n, ""). That for late evidence is the
(epoch, version) of the action's record, and a nonce."""


class _Stored(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class Share(_Stored, frozen=True):
    """What one effect takes of one budget."""

    balance: str
    """The id of the budget's record."""
    amount: Decimal
    per_ms: int


class Charge(_Stored, frozen=True):
    """What a step takes of its budgets."""

    shares: tuple[Share, ...]
    """What late evidence takes. That is more than was reserved if an earlier send was larger."""
    tickets: tuple[Ticket, ...]
    """One for each time that it counts. None are left once it is proved not applied."""

    @property
    def was_given_back(self) -> bool:
        return not self.tickets or bool(self.tickets[0][2])


class Reservation(_Stored, frozen=True):
    step: str
    """The start of its external key. A step's name may be long, and may name a customer."""
    ticket: Ticket
    amount: Decimal
    created_ms: int
    """When its action was created, since that action's id may be used again."""
    at_ms: int


class Balance(_Stored, frozen=True):
    """One budget. Its name, type and scope are those of its latest reservation.

    Its limit and `per` are those that it was last given, even by an effect that it refused.
    """

    name: str = ""
    """Empty once that scope is erased."""
    limit: Decimal = Decimal(0)
    per_ms: int = FOR_EVER_MS
    type: str = ""
    scope: str = ""
    """The digest of the scope."""
    shortest_ms: int = FOR_EVER_MS
    longest_ms: int = 0
    """Of the windows that it was asked for. They decide how finely and how long it remembers."""
    spent: tuple[tuple[int, Decimal], ...] = ()
    """(time, amount), oldest first. Each amount was applied no later than its time."""
    reserved: dict[str, tuple[Reservation, ...]] = {}
    """The reservations, by the id of their action."""

    def spent_within(self, per_ms: int, now_ms: int) -> Decimal:
        return total([amount for at_ms, amount in self.spent if at_ms >= now_ms - per_ms])

    def reserved_amount(self) -> Decimal:
        return total([it.amount for each in self.reserved.values() for it in each])


class Usage(Struct):
    """One budget. Amounts are decimal text, so that they stay exact."""

    name: str
    """Empty if it was erased."""
    limit: str
    per: float | None
    """In seconds. Like the limit, it is what the budget was last given."""
    type: str
    spent: str
    reserved: str
    """For effects that are open, or about to be sent."""
    left: str
    reserved_by: list[str]
    """The ids of those actions."""
    used_at: str

    @property
    def window(self) -> str:
        return f"{self.per:.12g} s" if self.per else "for ever"


def balance_id(namespace: str, name: str) -> str:
    return digest("budget", namespace, name)[:24]


def scope_digest(scope: str) -> str:
    return scope and digest(scope)[:16]


def total(amounts: Iterable[Decimal]) -> Decimal:
    """Exact, whatever decimal context the application has set."""
    return reduce(_EXACT.add, amounts, Decimal(0))
