"""A client for agents: propose an action, and get its one result however often you ask."""

from onceward.client.answers import Action, ActionType, Conflict, Effect, Refused
from onceward.client.clients import AsyncClient, Client
from onceward.errors import Unavailable

__all__ = [
    "Action",
    "ActionType",
    "AsyncClient",
    "Client",
    "Conflict",
    "Effect",
    "Refused",
    "Unavailable",
]
