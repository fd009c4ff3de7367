"""The provider that every system calls. It does not deduplicate.

It runs inside the caller, or else behind `provider_server` at $BENCH_URL. Its ledger is a file,
which outlives `kill -9`. A charge is applied at once, and its reply comes after the delay, or is
lost.
"""

import asyncio
import os
import random
import time
from pathlib import Path

TIMEOUT_S = float(os.environ.get("BENCH_TIMEOUT_S", 30))
_PATH = Path(os.environ["BENCH_LEDGER"])
_LEDGER = os.open(_PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_DELAY_S = float(os.environ.get("BENCH_DELAY_S", 0))
_LOST = float(os.environ.get("BENCH_LOST_REPLIES", 0))
if _URL := os.environ.get("BENCH_URL"):
    import httpx2

    _limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
    _client = httpx2.AsyncClient(base_url=_URL, limits=_limits, timeout=TIMEOUT_S, trust_env=False)


async def charge(order: str) -> dict:
    if _URL:
        return (await _client.post("/charges", json={"order": order})).raise_for_status().json()
    os.write(_LEDGER, f"{order}\n".encode())
    if _DELAY_S:
        await asyncio.sleep(_DELAY_S)
    return _reply(order)


def charge_blocking(order: str) -> dict:
    os.write(_LEDGER, f"{order}\n".encode())
    if _DELAY_S:
        time.sleep(_DELAY_S)
    return _reply(order)


def charges() -> list[str]:
    return _PATH.read_text().split()


def charges_of(order: str) -> list[dict]:
    return [result_of(order)] * charges().count(order)


def result_of(order: str) -> dict:
    return {"charge": f"ch_{order}"}


def _reply(order: str) -> dict:
    if _LOST and random.random() < _LOST:
        raise ConnectionResetError("the reply was lost")
    return result_of(order)
