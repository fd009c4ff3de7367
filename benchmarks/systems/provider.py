"""The provider that every system calls. It does not deduplicate.

It runs inside the caller, so that no HTTP stack is measured. Its ledger is a file, which outlives
`kill -9`. A charge is applied at once, and its reply comes after the delay, or is lost.
"""

import asyncio
import os
import random
import time
from pathlib import Path

_PATH = Path(os.environ["BENCH_LEDGER"])
_LEDGER = os.open(_PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_DELAY_S = float(os.environ["BENCH_DELAY_S"])
_LOST = float(os.environ["BENCH_LOST_REPLIES"])


async def charge(order: str) -> dict:
    os.write(_LEDGER, f"{order}\n".encode())
    if _DELAY_S:
        await asyncio.sleep(_DELAY_S)
    return _reply(order)


def charge_blocking(order: str) -> dict:
    os.write(_LEDGER, f"{order}\n".encode())
    if _DELAY_S:
        time.sleep(_DELAY_S)
    return _reply(order)


def charges_of(order: str) -> list[dict]:
    return [result_of(order)] * _PATH.read_text().split().count(order)


def result_of(order: str) -> dict:
    return {"charge": f"ch_{order}"}


def _reply(order: str) -> dict:
    if _LOST and random.random() < _LOST:
        raise ConnectionResetError("the reply was lost")
    return result_of(order)
