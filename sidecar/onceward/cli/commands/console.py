import asyncio
import re
from contextlib import suppress

import click

from onceward.app.backend import connect
from onceward.cli.actions import catalog_at_hand, user_name
from onceward.cli.options import CONNECTION, with_settings
from onceward.cli.output import say
from onceward.settings.model import Settings

_BESIDE_A_SIDECAR = "127.0.0.1:8474"


@click.command("console")
@with_settings(*CONNECTION, "handlers", "http", "http_hosts")
def command(settings: Settings) -> None:
    """Serve the operators' console, without running any action.

    Unless `http` is set, it listens on 127.0.0.1:8474, beside a sidecar's port. If no configured
    credential can sign in, it prints tokens that last until it exits.
    """
    from onceward.app.serving import listen
    from onceward.console import server

    if "http" not in settings.model_fields_set:
        settings = settings.model_copy(update={"http": _BESIDE_A_SIDECAR})
    name = re.sub(r"[^\w.@-]", "_", user_name(), flags=re.ASCII) or "console"
    made = server.own_credentials(settings, name)
    settings = settings.model_copy(update={"credentials": made or settings.credentials})

    async def main() -> None:
        async with connect(settings, catalog_at_hand(settings)) as backend:
            with listen(settings.http_address) as listener:
                host, port = settings.http.rpartition(":")[0], listener.getsockname()[1]
                say(f"The console of {settings.namespace} is at http://{host}:{port}/console/")
                for credential in made.values():
                    say(f"Token of the {credential.role}: {credential.tokens[0]}")
                await server.serve(backend, listener)

    with suppress(KeyboardInterrupt):
        asyncio.run(main())
