"""The console in a process of its own, which does no other work."""

import secrets
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Route

from onceward.access import PERMISSIONS
from onceward.app.backend import Backend
from onceward.app.serving import Limits, config_of
from onceward.console.app import build_console
from onceward.errors import SetupError
from onceward.settings.http import Credential
from onceward.settings.model import Settings
from onceward.settings.security import is_loopback


def own_credentials(settings: Settings, user: str) -> dict[str, Credential]:
    """Credentials for this run alone, where the settings have none that could sign in.

    They give nothing away: whoever reads them started a process that can reach the store.
    """
    if any("inspect" in PERMISSIONS[it.role] for it in settings.credentials.values()):
        return {}
    if not is_loopback(settings.http_address[0]):
        raise SetupError(
            "off loopback the console needs `credentials` with the role operator, approver or "
            "viewer; configure one, or listen on 127.0.0.1"
        )
    return {
        name: Credential.model_validate({"role": role, "token": secrets.token_hex(16)})
        for name, role in ((user, "operator"), (f"{user}.approver", "approver"))
    }


async def serve(backend: Backend, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    home = Route("/", RedirectResponse("/console/"))
    app = Starlette(routes=[home, Mount("/console", build_console(backend))])
    await uvicorn.Server(config_of(app, Limits(max_waiters=0))).serve([listener])
