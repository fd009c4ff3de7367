"""Reserving, settling and reading budgets (R21). `core/rules/budgets.py` tells how it all works."""

import asyncio
import contextvars
import secrets
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from onceward.core import indexes
from onceward.core.budgets import (
    FOR_EVER_MS,
    Charge,
    Reservation,
    Share,
    Usage,
    balance_id,
    scope_digest,
    total,
)
from onceward.core.change import Change, clip
from onceward.core.record import Fence, Record, Step
from onceward.core.rules import budgets
from onceward.core.rules.budgets import Claim, Fate, OnBalance, Refusal
from onceward.core.text import iso
from onceward.errors import BadInput, OncewardError, Unavailable
from onceward.plugins.budgets import Budget, combined
from onceward.plugins.effects import Effect
from onceward.plugins.signals import Rejected
from onceward.runtime import calls
from onceward.runtime.clock import Clock
from onceward.runtime.committer import MAX_BATCH, Committer
from onceward.runtime.keyrules import KeyRules
from onceward.runtime.paging import MAX_PAGE
from onceward.runtime.telemetry import Observer
from onceward.secrets import describe, scrub
from onceward.store.protocol import Store, load_in_pieces
from onceward.store.records import Unreadable, unpack

_PAUSES_S = (0, 0.01, 0.04, 0.2)
"""Before each further look at a budget in which another action is about to decide."""
_LATE_TRIES = 12
KnownOpen = list[tuple[str, Reservation]]


class Budgets(Observer):
    def __init__(
        self, store: Store, clock: Clock, committer: Committer, key_rules: KeyRules
    ) -> None:
        self._store = store
        self._clock = clock
        self._committer = committer
        self._key_rules = key_rules
        self._namespace = key_rules.policy.namespace
        self._charging: set[str] = set()
        self._reviews: dict[str, asyncio.Task[KnownOpen]] = {}

    async def claims(
        self, effect: Effect[Any, Any], key: str, arguments: tuple[Any, ...]
    ) -> list[Claim] | Refusal:
        """Ask an effect for its budgets. They come in the order in which they must be taken."""
        assert effect._budgets
        timeout_ms = effect._read_timeout_ms
        try:
            named = await calls.read(effect._budgets, key, *arguments, timeout_ms=timeout_ms)
            claims = [self._claim(it) for it in combined(named)]
        except Rejected as error:
            return Refusal("", clip(scrub(str(error))) or "rejected")
        except Exception as error:
            raise RuntimeError(f"the budgets of {effect.name} failed: {describe(error)}") from None
        return sorted(claims, key=lambda it: it.share.balance)

    def _claim(self, budget: Budget) -> Claim:
        id = balance_id(self._namespace, budget.name)
        share = Share(id, Decimal(budget.amount), budget._per_ms or FOR_EVER_MS)
        return Claim(budget.name, Decimal(budget.limit), share)

    async def reserve(
        self, lease_fence: Fence, record: Record, step: str, claims: Sequence[Claim]
    ) -> Charge | Refusal | None:
        """None means that it cannot be decided now.

        The record's own fence is later than the lease's if a cancel shared its last commit.
        """
        ticket, now_ms = (*lease_fence, ""), self._clock.now_ms()
        with suppress(Unavailable):
            for claim in claims:
                reservation = budgets.reservation_for(record, step, ticket, claim.share, now_ms)
                verdict = await self._take(record, reservation, claim)
                if verdict != "taken":
                    return budgets.refusal_of(claim) if verdict == "refused" else None
            return Charge(tuple([it.share for it in claims]), (ticket,))
        return None

    async def _take(self, record: Record, reservation: Reservation, claim: Claim) -> str:
        id = claim.share.balance
        known_open: KnownOpen = []
        for pause_s in (*_PAUSES_S, None):
            rule = OnBalance(budgets.reserve, record, reservation, claim, known_open)
            verdict, _ = await self._committer.submit(id, rule)
            if verdict in ("taken", "refused") or pause_s is None:
                break
            await asyncio.sleep(pause_s)
            if verdict == "needs_review":
                known_open = await self._shared_review(id)
        return verdict

    def committed(self, change: Change) -> None:
        for step in change.record.steps:
            if step.charge:
                break
        else:
            return
        for step in budgets.newly_settled(change):
            assert step.charge
            self.follow(change.record, step.charge.shares)
            if step.is_undercharged and change.id not in self._charging:
                self._charging.add(change.id)
                self._committer.spawn(self._charge_late(change.id))

    def follow(self, record: Record, shares: Sequence[Share]) -> None:
        """Tell these budgets, in the background, what a stored record says."""
        rule = OnBalance(budgets.follow, record, self._clock.latest_ms())
        for share in shares:
            self._committer.submit_until_stored(share.balance, rule)

    async def _shared_review(self, id: str) -> KnownOpen:
        task = self._reviews.get(id)
        if task is None:
            task = asyncio.create_task(self._review(id), context=contextvars.Context())
            task.add_done_callback(lambda it: it.cancelled() or it.exception())
            task.add_done_callback(lambda _: self._reviews.pop(id))
            self._reviews[id] = task
        return await asyncio.shield(task)

    async def _review(self, id: str) -> KnownOpen:
        """Settle a balance by the actions that have reserved in it."""
        (stored,) = await self._store.load([id])
        balance = unpack(stored).balance if stored else None
        reserved = balance.reserved if balance else {}
        fates: dict[tuple[str, Reservation], Fate | None] = {}
        ids, policy, now_ms = iter(reserved), self._key_rules.policy, self._clock.now_ms()
        async for piece in load_in_pieces(self._store, list(reserved)):
            for found, action_id in zip(piece, ids, strict=False):
                with suppress(Unreadable):
                    action = unpack(found) if found else None
                    for it in reserved[action_id]:
                        fates[action_id, it] = None
                        if action and action.created_ms == it.created_ms:
                            fates[action_id, it] = budgets.fate(action, it, policy, now_ms)
        if not {"open", "undecided"}.issuperset(fates.values()):
            rule = OnBalance(budgets.settle, fates, self._clock.latest_ms())
            await self._committer.submit(id, rule)
        return [it for it, fate in fates.items() if fate == "open"]

    async def _charge_late(self, action_id: str) -> None:
        """Count an effect that was given back and then found, or that was applied twice."""
        with suppress(OncewardError):  # The sweep comes back to it.
            for _ in range(_LATE_TRIES):
                (stored,) = await self._store.load([action_id])
                record = unpack(stored) if stored else None
                owing = [it for it in record.steps if it.is_undercharged] if record else []
                if not (record and owing):
                    break
                await self._charge(record, owing[0])
        self._charging.discard(action_id)

    async def _charge(self, record: Record, step: Step) -> None:
        assert step.charge
        submit, now_ms = self._committer.submit, self._clock.now_ms()
        ticket = record.stamp.epoch, record.stamp.version, secrets.token_hex(6)
        for share in step.charge.shares:
            reservation = budgets.reservation_for(record, step.name, ticket, share, now_ms)
            await submit(
                share.balance, OnBalance(budgets.add, record.id, reservation, share.per_ms)
            )
        adopt = partial(budgets.adopt, step_name=step.name, ticket=ticket)
        if after := (await submit(record.id, adopt))[1]:
            self.follow(after, step.charge.shares)

    async def sweep(self) -> None:
        """Finish what a crash left, and delete the balances in which nothing counts any more."""
        owing, due = await self._store.count([indexes.UNDERCHARGED, indexes.BUDGETS_DUE])
        for it in await self._store.scan(indexes.UNDERCHARGED, limit=MAX_BATCH) if owing else ():
            await self._charge_late(it.id)
        now_ms, after = self._clock.now_ms(), None
        while due:
            page = await self._store.scan(indexes.BUDGETS_DUE, after=after, limit=MAX_BATCH)
            await asyncio.gather(*[self._tidy(it.id) for it in page if it.score <= now_ms])
            if len(page) < MAX_BATCH or (after := page[-1]).score > now_ms:
                return

    async def _tidy(self, id: str) -> None:
        with suppress(Unreadable):
            await self._review(id)
            await self._committer.submit(id, OnBalance(budgets.retire))

    async def erase(self, scope: str) -> None:
        index = indexes.budgets_of(scope_digest(scope))
        while page := await self._store.scan(index, limit=MAX_BATCH):
            rule = OnBalance(budgets.erase, scope)
            await asyncio.gather(*[self._committer.submit(it.id, rule) for it in page])

    async def usage(self, name: str = "", limit: int = 100) -> list[Usage]:
        """The budget of this name if it is in use, or else those that were used last."""
        if not 1 <= limit <= MAX_PAGE:
            raise BadInput("too_large", f"a list holds from 1 to {MAX_PAGE} budgets")
        ids = [balance_id(self._namespace, name)]
        if not name:
            ids = [
                it.id for it in await self._store.scan(indexes.BUDGETS, limit=limit, reverse=True)
            ]
        found = []
        for stored in filter(None, await self._store.load(ids) if ids else ()):
            with suppress(Unreadable):
                found.append(_usage(unpack(stored), self._clock.now_ms()))
        return found


def _usage(record: Record, now_ms: int) -> Usage:
    balance = record.balance
    assert balance
    spent, reserved = balance.spent_within(balance.per_ms, now_ms), balance.reserved_amount()
    left = total([balance.limit, spent.copy_negate(), reserved.copy_negate()])
    return Usage(
        name=balance.name,
        limit=f"{balance.limit:f}",
        per=None if balance.per_ms == FOR_EVER_MS else balance.per_ms / 1000,
        type=balance.type,
        spent=f"{spent:f}",
        reserved=f"{reserved:f}",
        left=f"{max(Decimal(0), left):f}",
        reserved_by=list(balance.reserved),
        used_at=iso(record.since_ms),
    )
