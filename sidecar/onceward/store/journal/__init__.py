"""`--durability journal`: a store that may forget, made durable by a log that does not.

Every commit goes to Redis first, and then to a Kafka topic, the journal. The caller hears of it
only once both have it, so no send starts and no offset is committed on Redis's word alone. A writer
can die between the two, so whoever reads a record or an event journals it too, unless it has just
done so. An entry is a whole state of one record. Entries can therefore arrive twice or out of
order, and the one with the highest version counts.

When Redis is emptied, restarted or replaced, it is closed, and one sidecar recovers it. It appends
a marker, which begins a new epoch, and waits for a short horizon. Each writer looks for a marker
at least once in that time, so after the wait nobody is still being told that a write of the old
epoch is safe. The sidecar then folds the journal to the newest state of each record, and puts that
back. No lease survives a recovery.

Every call also tells Redis of the last frame that its process appended, the anchor. A Redis that
still has its data lacks only what came after its anchor, so only that tail is read and replayed.
One that is empty is rebuilt from the whole journal. And a journal that lacks the anchor's frame is
behind the store, and is refused. Frames also tell how many writes each shard had, which gives away
an older copy of Redis even on the same server. A process that is in touch with a shard knows that
number itself. One that is new or was away is turned back until it has read the latest frames.

A checkpoint appends the fold to the journal and drops all that came before, which bounds its size.

`store.py` journals each call, `writer.py` appends and watches for markers, and `keeper.py` keeps a
process in the current epoch and makes checkpoints. The others hold the formats, fold and recovery.
"""

from onceward.store.journal.frames import published_mark
from onceward.store.journal.recovery import Duties
from onceward.store.journal.store import JournalStore

__all__ = ["Duties", "JournalStore", "published_mark"]
