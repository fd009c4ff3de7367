"""One calendar or address book on a WebDAV server."""

from typing import NamedTuple

from pydantic import Field

from onceward_handlers.common.actions import Names
from onceward_handlers.common.config import Seconds, Timeout
from onceward_handlers.common.outcomes import Meaning
from onceward_handlers.common.web import Answer, Auth, Destination, Web
from onceward_handlers.dav import lines

STATUSES: dict[int, Meaning] = {
    **dict.fromkeys((400, 413, 415), "rejected"),
    # No right, no collection, a failed precondition, a lock, no room: a person or time mends these.
    **dict.fromkeys((403, 404, 409, 412, 423, 507), "not_applied"),
}
XML = {"content-type": "application/xml; charset=utf-8"}

_PROPFIND = b'<propfind xmlns="DAV:"><prop><resourcetype/></prop></propfind>'


class Location(Destination):
    auth: Auth | None = None


class Settings(Location):
    timeout: Timeout = 15
    settle: Seconds = 15
    depends_on: Names = Field(default=[])


class Item(NamedTuple):
    lines: list[str]
    etag: str | None


class Collection:
    def __init__(self, location: Location, timeout: float, media_type: str) -> None:
        self.web = Web(location, timeout, location.auth)
        self._media_type = media_type

    async def get(self, name: str) -> Item | None:
        answer = await self.web.read("GET", self.web.at(f"/{name}"), {"accept": self._media_type})
        if answer.status != 404:
            return Item(lines.read(answer.expect(200).body), answer.headers.get("etag"))
        # A collection that is gone gives 404 too, and that says nothing about the item.
        whole = await self.web.read("PROPFIND", self.web.at("/"), XML | {"depth": "0"}, _PROPFIND)
        if whole.status != 207:
            raise ValueError(f"no collection is at the configured url (HTTP {whole.status})")
        return None

    async def put(self, name: str, content: list[str], over: str | None = None) -> Answer:
        """Write only if the item is still the version `over`, or still does not exist."""
        headers = {"if-match": over} if over else {"if-none-match": "*"}
        headers["content-type"] = f"{self._media_type}; charset=utf-8"
        return await self.web.write("PUT", self.web.at(f"/{name}"), headers, lines.write(content))
