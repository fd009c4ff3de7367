"""Under `fsync`, the markers name the store, so that a new sidecar can tell that it is another."""

import secrets

from msgspec.structs import replace

from onceward.errors import BadInput, StoreLost
from onceward.store.journal.frames import Marker
from onceward.store.journal.markers import (
    NEW,
    OLD,
    Markers,
    append_marker,
    read_markers,
    switch_error,
)
from onceward.store.journal.protocols import Condition, Log
from onceward.store.redis.link import AFTER_A_LOSS
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.shared import FORMAT


def loss_of(markers: Markers, store: Condition) -> str:
    """What was lost, or empty. Raises for a namespace that has a journal."""
    if markers.durability == "journal" or store.epoch:
        raise switch_error("journal")
    if markers.all and store.identity != markers.identity:
        return "it was replaced by another" if store.identity else "it is empty"
    if markers.all and store.format < markers.format:  # A store is migrated before its marker.
        return "it went back to before its migration"
    return store.problem if store.identity else ""


async def open_witnessed(store: RestorableRedis, log: Log, by: str) -> None:
    # The markers first: a store exists before the marker that names it.
    markers = await read_markers(log)
    if markers.all:
        refuse_loss(markers, await store.inspect())
    await store.open()
    found = await store.inspect()
    if not markers.all or markers.format < FORMAT:
        await append_marker(log, _marker(store, found.identity, by, OLD if markers.all else NEW))
        markers = await read_markers(log)
    refuse_loss(markers, found)


async def witness_encryption(store: RestorableRedis, log: Log, by: str) -> None:
    """From here on, a store that holds plaintext is refused, and not encrypted anew."""
    marker = _marker(store, (await store.inspect()).identity, by, "it is encrypted")
    await append_marker(log, replace(marker, encrypted=True))


def refuse_loss(markers: Markers, store: Condition) -> None:
    if loss := loss_of(markers, store):
        raise StoreLost(
            f"Redis does not hold the store that this namespace ran on: {loss}. If --redis is "
            f"right, acknowledged writes are lost. {AFTER_A_LOSS}"
        )


async def accept_loss(store: RestorableRedis, log: Log, by: str) -> str:
    """Reopen a lost store with what is left in it, and return what the loss was."""
    markers, found = await read_markers(log), await store.inspect()
    loss = loss_of(markers, found)
    if not loss:
        raise BadInput("refused", "no loss of this store is known, so there is none to accept")
    identity = secrets.token_hex(8)
    format = markers.format if markers.all else found.format  # Only a sidecar migrates.
    if found.format < format:
        await store.migrate()
    await store.accept_loss(identity, format)
    marker = replace(_marker(store, identity, by, loss), accepts_loss=True, format=format)
    await append_marker(log, marker)
    return loss


def _marker(store: RestorableRedis, identity: str, by: str, why: str) -> Marker:
    at_ms, shards = store.reading.store_ms, store.shards
    return Marker(durability="fsync", identity=identity, shards=shards, at_ms=at_ms, by=by, why=why)
