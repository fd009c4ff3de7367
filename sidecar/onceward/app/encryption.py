"""What a sidecar that has a data key does as it starts. The first one encrypts the store."""

import time
from collections.abc import Callable, Sequence

from onceward.app.migration import let_sends_end
from onceward.core.identity import KeyRule
from onceward.errors import StoreLost
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.journal import JournalStore
from onceward.store.journal.markers import Markers, require_own_store
from onceward.store.journal.protocols import Tip
from onceward.store.redis.link import AFTER_A_LOSS
from onceward.store.sealed import rewriting
from onceward.store.sealed.restorable import SealedRestorable
from onceward.store.sealed.store import SealedStore

_REPORT_EVERY_S = 2


async def open_encrypted(
    settings: Settings, store: SealedStore, rules: Sequence[KeyRule], *, was_encrypted: bool
) -> None:
    """Without a journal, once the inner store is open.

    With `was_encrypted`, plaintext can only be an old copy or a forgery, and must not be sealed.
    """
    vault = store.vault
    if (fact := await store.read_state()).version:
        vault.adopt(fact)
    if vault.state is None or vault.state.plain:
        if was_encrypted:
            why = vault.refuse("A store without the encryption that Kafka knows of")
            raise StoreLost(f"{why} {AFTER_A_LOSS}")
        if not await store.is_unused():
            await _let_sends_end(settings, store, rules)
            await rewriting.encrypt(store, reporter(log.info), log.warning)
            log.info("encrypted the store", key=vault.current)
    await store.open()


async def before_recovery(
    settings: Settings, store: SealedRestorable, markers: Markers, rules: Sequence[KeyRule]
) -> None:
    """With a journal, opening the store encrypts it. A wrong key must not get that far."""
    await store.inspect()
    found = await store.inner.inspect()
    require_own_store(markers, found)
    if markers.encrypted and store.vault.state is None:
        await store.log.require_key()
    elif markers.all and not (markers.encrypted or found.problem):
        store.inner.adopt(found.identity, found.epoch, Tip())
        await _let_sends_end(settings, store, rules)


async def after_recovery(store: SealedRestorable, journal: JournalStore) -> None:
    if store.vault.state and store.vault.state.plain:
        log.warning("the journal held plaintext, which was trusted this once and is dropped")
    await rewriting.drop_plaintext(store, journal, reporter(log.info), log.warning)


async def _let_sends_end(settings: Settings, store: SealedStore, rules: Sequence[KeyRule]) -> None:
    """Sidecars without a key are about to be shut out, and could not store their replies."""

    async def is_plain() -> bool:
        return not (await store.read_state()).version

    if await is_plain():
        log.warning("the store holds plaintext, which is trusted this once and encrypted")
        await let_sends_end(store.inner, is_plain, rules, settings.shutdown_timeout)


def reporter(tell: Callable[[str], object]) -> Callable[[str], None]:
    """Tells of each new step, and of the counts within a step now and then."""
    step, quiet_until = "", 0.0

    def report(progress: str) -> None:
        nonlocal step, quiet_until
        if progress.partition(":")[0] != step or time.monotonic() >= quiet_until:
            step, quiet_until = progress.partition(":")[0], time.monotonic() + _REPORT_EVERY_S
            tell(progress)

    return report
