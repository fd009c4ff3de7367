"""`onceward migrate` or `onceward import`, killed at the point that DIE_AT names."""

import os
import signal

from onceward.cli.main import main
from onceward.store.journal import copies, store
from onceward.store.redis.restorable import RestorableRedis


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


POINTS = {
    "before the fence": (RestorableRedis, "fence"),
    "with the target emptied": (RestorableRedis, "restore"),
    "while comparing": (copies, "compare"),
    "before the target opens": (RestorableRedis, "settle"),
    "with keys in Redis and not in the journal": (store, "_retirement"),
}

if __name__ == "__main__":
    setattr(*POINTS[os.environ["DIE_AT"]], die)
    main()
