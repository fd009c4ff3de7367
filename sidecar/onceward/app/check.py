"""Whether a sidecar with these settings would start and work. Nothing is changed."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from onceward.app.backend import load_catalog, require_kafka
from onceward.app.folder import STORE_FILE, require_usual_place, was_used
from onceward.app.folderstore import FolderStore
from onceward.app.notify import hooks_of
from onceward.app.sidecar import check_handlers, topics_in_use
from onceward.app.stores import check_marks, make_redis, make_vault, seal, seal_with_log
from onceward.errors import OncewardError, SetupError, StoreLost
from onceward.plugins.catalog import Catalog
from onceward.runtime import keyrules
from onceward.settings.model import Settings
from onceward.store.journal.markers import (
    Markers,
    read_markers,
    require_frame,
    require_own_store,
    switch_error,
)
from onceward.store.journal.protocols import Condition, Log
from onceward.store.journal.witness import loss_of
from onceward.store.protocol import Fact, Reading, Store
from onceward.store.redis.link import AFTER_A_LOSS, is_open_to_all
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.shared import ENCRYPTION, FORMAT, no_key
from onceward.transport.kafka.check import WILL_BE_CREATED, CheckResult, check_kafka
from onceward.transport.kafka.journal import KafkaLog
from onceward.transport.signing import Keyring, SigningKey

_TO_MIGRATE = f"has format 1, and will be migrated to format {FORMAT} by the first new sidecar"


class Checker:
    """Each check that can run does, so that one pass shows every problem."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._catalog: Catalog | None = None
        self._findings: list[CheckResult] = []

    async def run(self) -> list[CheckResult]:
        settings = self._settings
        mode = "embedded" if settings.embedded else f"durability {settings.durability}"
        self._ok("settings", f"namespace {settings.namespace}, {mode}")
        with self._trying("plugins"):
            self._check_plugins()
        with self._trying("keys"):
            self._check_keys()
        with self._trying("notify"):
            self._check_notify()
        if settings.embedded:
            with self._trying("store"):
                await self._check_embedded()
            return self._findings
        with self._trying("Kafka"):
            require_kafka(settings)
            checkpoints = settings.durability == "journal" and "relay" in settings.roles
            topics = topics_in_use(settings)
            self._findings += await check_kafka(settings, topics, checkpoints=checkpoints)
        with self._trying("Redis"):
            await self._check_redis()
        return self._findings

    def _ok(self, what: str, detail: str) -> None:
        self._findings.append(CheckResult(what, True, detail))

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except OncewardError as error:
            self._findings.append(CheckResult(what, False, str(error)))

    def _check_plugins(self) -> None:
        self._catalog = catalog = load_catalog(self._settings)
        check_handlers(self._settings, catalog)
        self._ok("plugins", ", ".join(catalog.handlers) or "no handler, and no worker role")
        for topic, plain in self._settings.kafka_intake.items():
            rule = handler._rule if (handler := catalog.handler_of([plain.type])) else None
            if rule and not rule.key and rule.consequence == "high":
                raise SetupError(
                    f"The records of {topic} have no actionkey, so the handler of {plain.type} "
                    "needs key= with a field of the payload."
                )

    def _check_keys(self) -> None:
        if vault := make_vault(self._settings):
            self._ok("keys", f"data_key_file can be read, and its first key is {vault.first}")
        if path := self._settings.keyring:
            Keyring(path)
            self._ok("keys", f"the keyring {path} can be read")
        if path := self._settings.receipt_key:
            SigningKey.load(path)
            self._ok("keys", f"the receipt key {path} can be read")

    def _check_notify(self) -> None:
        where = "" if "relay" in self._settings.roles else ", from a sidecar with the role relay"
        for name, hook in hooks_of(self._settings).items():
            what = "signed webhooks" if hook.secret else "chat messages"
            when = ", ".join(self._settings.notify[name].when)
            self._ok("notify", f"{name} gets {what} for {when}{where}")

    async def _check_embedded(self) -> None:
        require_usual_place(self._settings)
        path = self._settings.data_dir.absolute() / STORE_FILE
        if not was_used(path.parent):
            self._ok("store", f"{path} will be created")
            return
        store = FolderStore(self._settings, oldest_format=1)
        try:
            await store.open()
            self._ok("store", f"{path} {_TO_MIGRATE}" if await store.is_old() else str(path))
            await self._check_content(store)
        finally:
            await store.close()

    async def _check_redis(self) -> None:
        redis = make_redis(self._settings)
        try:
            found = await redis.inspect()
            self._ok("Redis", f"{redis.shards} shard(s); its settings and permissions will do")
            with self._trying("Redis login"):
                await self._check_login()
            with self._trying("clock"):
                self._check_clock(redis.reading)
            with self._trying("store"):
                await self._check_store(redis, found)
            await self._check_content(cast(Store, _Peeker(redis)))
        finally:
            await redis.close()

    async def _check_login(self) -> None:
        if await is_open_to_all(self._settings, f"ow:{self._settings.namespace}:"):
            raise SetupError(
                "Redis also serves a client that gives no password, so the agent could write to "
                "the store. Give the user `default` a password, or run `ACL SETUSER default off`."
            )

    def _check_clock(self, reading: Reading) -> None:
        skew_s = abs(time.time() - reading.store_ms / 1000)
        age_s = asyncio.get_running_loop().time() - reading.asked_at
        if skew_s - age_s > self._settings.max_skew:
            raise SetupError(
                f"This clock and Redis's differ by {skew_s:.1f} s, which is more than max_skew, so "
                "nothing would be sent. Synchronize them."
            )
        self._ok("clock", "agrees with Redis's within max_skew")

    async def _check_store(self, redis: RestorableRedis, found: Condition) -> None:
        settings = self._settings
        what = f"topic {settings.topics.journal}"
        topic = next((it for it in self._findings if it.what == what), None)
        if topic is None or not topic.ok:
            raise SetupError("It cannot be compared with the journal's topic. Mend Kafka first.")
        markers = Markers([], 0)
        if not topic.detail.startswith(WILL_BE_CREATED):
            log: Log = KafkaLog(settings)
            try:
                markers = await read_markers(log)
                if settings.durability == "journal" and (vault := make_vault(settings)):
                    log = sealed = seal_with_log(redis, log, vault).log
                    if not found.identity:
                        await sealed.require_key()
                if markers.durability == settings.durability and found.identity == markers.identity:
                    check_marks(settings, redis)
                    found = await redis.inspect()
                    await require_frame(log, found.anchor)
            finally:
                await log.close()

        detail = "open" if found.identity else "will be created"
        if settings.durability == "journal":
            require_own_store(markers, found)
            if markers.epoch and (found.problem or found.epoch != markers.epoch):
                why = found.recovery or found.problem or "it is behind the journal"
                raise StoreLost(
                    f"It is closed ({why}). If --redis is right, a sidecar recovers it."
                )
        elif markers.durability == "journal":
            raise switch_error("journal")
        elif loss := loss_of(markers if settings.durability == "fsync" else Markers([], 0), found):
            raise StoreLost(f"It lost acknowledged writes: {loss}. {AFTER_A_LOSS}")
        self._ok("store", _TO_MIGRATE if found.format < FORMAT else detail)

    async def _check_content(self, store: Store) -> None:
        with self._trying("encryption"):
            fact = (await store.list_facts(ENCRYPTION)).get(ENCRYPTION)
            if vault := make_vault(self._settings):
                if fact:
                    vault.adopt(fact)
                    store = seal(store, vault)
                self._ok("encryption", vault.describe())
            elif fact:
                raise no_key("The store")
            await self._check_key_rules(store)

    async def _check_key_rules(self, store: Store) -> None:
        if self._catalog is None:
            return
        rules = [handler._rule for handler in self._catalog.handlers.values()]
        conflicts = await keyrules.conflicts(store, rules)
        self._findings += [CheckResult("key rules", False, reason) for reason in conflicts]
        if not conflicts:
            self._ok("key rules", "none has changed")


class _Peeker:
    """All that `keyrules.conflicts` needs of a store, without opening, and so creating, it."""

    def __init__(self, redis: RestorableRedis) -> None:
        self._redis = redis

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        return await self._redis.peek_facts(prefix)
