import asyncio
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, cast

import click

from onceward.cli.actions import by_option
from onceward.cli.options import CONNECTION, with_settings
from onceward.cli.output import say
from onceward.errors import BadInput, SetupError
from onceward.settings.model import Settings
from onceward.store.shared import ENCRYPTION, no_key

if TYPE_CHECKING:
    from onceward.store.redis.restorable import RestorableRedis


@click.command("reopen")
@click.option("--accept-loss", is_flag=True, help="Agree that forgotten actions can be sent again.")
@by_option
@with_settings(*CONNECTION)
def command(settings: Settings, accept_loss: bool, by: str) -> None:
    """Go on with what is left, after the store or its journal has lost data for good.

    Stop every sidecar first. A forgotten action is not finished, and is sent again if it is
    delivered again, so check recent actions at their providers.
    """
    if not accept_loss:
        raise BadInput(
            "refused",
            "a forgotten action that is delivered again would be sent again; pass --accept-loss to "
            "agree to that, or restore the store from its latest files instead",
        )
    reopen = _reopen_folder if settings.embedded else _reopen
    loss = asyncio.run(reopen(settings, by[:200]))
    say(f"The loss is accepted ({loss}), and what was left is kept. Start the sidecars.")


async def _reopen_folder(settings: Settings, by: str) -> str:
    from onceward.app.folderstore import FolderStore
    from onceward.app.stores import make_vault

    store, vault = FolderStore(settings), make_vault(settings)
    try:
        return await store.accept_loss(by, vault.adopt if vault else None)
    finally:
        await store.close()


async def _reopen(settings: Settings, by: str) -> str:
    from onceward.app.backend import require_kafka
    from onceward.app.stores import check_marks, make_redis, make_vault, seal_with_log
    from onceward.store.journal.copies import refill
    from onceward.store.journal.markers import read_markers
    from onceward.store.journal.witness import accept_loss
    from onceward.transport.kafka.journal import KafkaLog

    require_kafka(settings)
    async with AsyncExitStack() as stack:
        redis, log = make_redis(settings), KafkaLog(settings)
        stack.push_async_callback(redis.close)
        stack.push_async_callback(log.close)
        check_marks(settings, redis)
        found, vault = await redis.inspect(), make_vault(settings)
        if state := (await redis.peek_facts(ENCRYPTION)).get(ENCRYPTION):
            if not vault:
                raise no_key("The store")
            vault.adopt(state)
        if settings.durability != "journal":
            return await accept_loss(redis, log, by)
        if not vault:
            return await refill(redis, log, by)
        sealed = seal_with_log(redis, log, vault)
        if not state:
            if not (await read_markers(log)).encrypted:
                raise SetupError("Redis holds no encrypted store. Leave out --data-key-file.")
            if found.used:
                raise SetupError(
                    "The journal is encrypted and Redis is not, so what Redis holds cannot be "
                    "trusted. Delete the namespace's keys in Redis, and run this again."
                )
            await sealed.log.require_key()
        return await refill(cast("RestorableRedis", sealed), sealed.log, by)
