"""One calendar or address book on a WebDAV server."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import httpx2

from onceward_handlers.common.actions import Fixed
from onceward_handlers.common.config import Seconds, Timeout
from onceward_handlers.common.outcomes import Ambiguous, Meaning
from onceward_handlers.common.web import Answer, Auth, Destination, Web
from onceward_handlers.dav import lines

_STATUSES: dict[int, Meaning] = {
    **dict.fromkeys((400, 413, 415), "rejected"),
    # No right, no collection, a failed precondition, a lock, no room: a person or time mends these.
    **dict.fromkeys((403, 404, 409, 412, 423, 507), "not_applied"),
}
_XML = {"content-type": "application/xml; charset=utf-8"}
# The standards' precondition, and the words that sabre/dav gives with a 400 in its place.
_UID_TAKEN = re.compile(rb"no-uid-conflict|with uid already exists")


class Kind(NamedTuple):
    media_type: str
    suffix: str
    namespace: str
    report: str
    data: str
    filter: str
    """What goes around a property's filter."""


CALENDAR = Kind(
    "text/calendar",
    "ics",
    "urn:ietf:params:xml:ns:caldav",
    "calendar-query",
    "calendar-data",
    '<c:comp-filter name="VCALENDAR"><c:comp-filter name="VEVENT">{}</c:comp-filter>'
    "</c:comp-filter>",
)
ADDRESS_BOOK = Kind(
    "text/vcard", "vcf", "urn:ietf:params:xml:ns:carddav", "addressbook-query", "address-data", "{}"
)


class NoSearch(Exception):
    """The server does not implement the search that CalDAV and CardDAV require."""


class Location(Destination):
    auth: Auth | None = None


class Settings(Location, Fixed):
    timeout: Timeout = 15
    settle: Seconds = 15


class Item(NamedTuple):
    url: httpx2.URL
    lines: list[str]
    etag: str | None


class Collection:
    def __init__(self, location: Location, timeout: float, kind: Kind) -> None:
        self.web = Web(location, timeout, location.auth)
        self._kind = kind

    async def find(self, uid: str) -> list[Item]:
        """The item at the address that its UID gives, or else wherever the server has filed it."""
        answer = await self._get(self._address(uid))
        if answer.status == 404:
            return [_item(await self._get(url)) for url in await self.search("UID", uid)]
        return [_item(answer)]

    async def search(self, name: str, text: str) -> dict[httpx2.URL, list[str]]:
        """The items that have a property with this name and value, by their address."""
        kind, root = self._kind, self.web.at("/")
        match = f"<c:text-match>{escape(text)}</c:text-match>"
        wanted = kind.filter.format(f'<c:prop-filter name="{name}">{match}</c:prop-filter>')
        query = (
            f'<c:{kind.report} xmlns="DAV:" xmlns:c="{kind.namespace}">'
            f"<prop><c:{kind.data}/></prop><c:filter>{wanted}</c:filter></c:{kind.report}>"
        )
        answer = await self.web.read("REPORT", root, _XML | {"depth": "1"}, query.encode())
        found = {}
        for response in _responses(answer):
            href = response.findtext("{DAV:}href", "").strip()
            data = response.findtext(f".//{{{kind.namespace}}}{kind.data}", "")
            if " 507 " in response.findtext("{DAV:}status", ""):
                raise ValueError("the server cut its list short")
            if not ((content := lines.read(data.strip().encode())) or href.endswith("/")):
                raise ValueError("the server listed an item and did not give its content")
            if lines.holds(content, name, text):  # Servers match parts of a value.
                found[root.join(href)] = content
        return found

    async def put(self, uid: str, content: list[str], over: Item | None = None) -> Answer:
        """Write only if the item is still the version `over`, or still does not exist."""
        headers = {"if-match": over.etag or ""} if over else {"if-none-match": "*"}
        headers["content-type"] = f"{self._kind.media_type}; charset=utf-8"
        url = over.url if over else self._address(uid)
        return await self.web.write("PUT", url, headers, lines.write(content))

    def _address(self, uid: str) -> httpx2.URL:
        return self.web.at(f"/{uid}.{self._kind.suffix}")

    async def _get(self, url: httpx2.URL) -> Answer:
        return await self.web.read("GET", url, {"accept": self._kind.media_type})


def uid_is_taken(answer: Answer) -> bool:
    return answer.status in (400, 403, 409, 412) and bool(_UID_TAKEN.search(answer.body))


async def require_stored(
    answer: Answer, look: Callable[[], Awaitable[Sequence[object]]], conflict: Meaning
) -> None:
    """Return if a PUT is applied. `look` lists the write, if the server has it.

    Any answer but the usual one is checked by reading, since a sign-in page can come with a 200,
    and a refusal can be of a proxy's second try. `conflict` is what it means that another item is
    in the way, when `look` finds nothing.
    """
    status = answer.status
    if status in (201, 204) and not answer.body:
        return
    if status not in _STATUSES:
        answer.require_applied({})  # Only a status of success goes on from here.
    in_the_way = status == 412 or uid_is_taken(answer)
    meaning = conflict if in_the_way else _STATUSES.get(status, "ambiguous")
    try:
        if await look():
            return
    except Exception as error:
        if in_the_way or meaning != "not_applied":
            raise Ambiguous(f"{answer}, and reading it back failed: {error}") from None
    answer.require_applied({status: meaning})


def _item(answer: Answer) -> Item:
    return Item(answer.url, lines.read(answer.expect(200).body), answer.headers.get("etag"))


def _responses(answer: Answer) -> list[ElementTree.Element]:
    if answer.status in (405, 501):
        raise NoSearch(f"the server cannot search the collection (HTTP {answer.status})")
    if answer.status == 404:
        raise ValueError("no collection is at the configured url (HTTP 404)")
    if b"<!DOCTYPE" in (body := answer.expect(207).body):
        raise ValueError("the server's XML has a DOCTYPE, which is not read")
    if (root := ElementTree.fromstring(body)).tag != "{DAV:}multistatus":
        raise ValueError("the server's answer to a search is no list")
    return root.findall("{DAV:}response")
