"""`onceward`, which sends itself SIGKILL once a round has done the work of the phase DIE_AFTER."""

import os
import signal

from onceward.cli.main import main
from onceward.runtime.notifier import Notifier

work = Notifier._next


async def work_and_die(notifier, round, guard):
    following = await work(notifier, round, guard)
    if round.phase == os.environ["DIE_AFTER"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return following


Notifier._next = work_and_die
main()
