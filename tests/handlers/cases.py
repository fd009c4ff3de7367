"""Each shipped handler with its server: configuration, a sample, and a count by the server."""

import base64
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx2
import vobject
import yaml
from standardwebhooks import Webhook, WebhookVerificationError

from onceward.testing import Sidecar
from onceward_handlers import entries
from tests.handlers.proxy import Proxy
from tests.handlers.servers import mail, twilio_stand_in
from tests.support.chromium import lean_chromium

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/remote-typescript"
AGENT_TOKEN = "token-of-the-agent"
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes ...").decode()

direct = httpx2.Client(trust_env=False, timeout=60)


@dataclass
class Case:
    plugin: str
    section: dict
    type: str
    sample: Callable[[str], dict]
    """From a word that no other action uses to a payload."""
    count: Callable[[dict], int | dict]
    proxy: Proxy
    callback: Callable | None = None

    def fresh(self, **changes):
        return self.sample(secrets.token_hex(6)) | changes

    def sidecar(self, **settings):
        settings = {"lanes": ["sales"], "max_attempts": 3, "reconcile_budget": 5} | settings
        return Sidecar(
            getattr(entries, self.plugin), plugins={self.plugin: self.section}, **settings
        )

    async def run(self, payload, **settings):
        async with self.sidecar(**settings) as sidecar:
            return await sidecar.run(await sidecar.submit(self.type, payload))


def documented(page, language):
    """The code blocks of a handler's docs page, or of its section on the page of services."""
    services = (ROOT / "docs/handlers/services.md").read_text().split("\n## ")
    sections = {it.partition("\n")[0].lower(): it for it in services}
    text = sections.get(page) or (ROOT / f"docs/handlers/{page}.md").read_text()
    parts = text.split(f"```{language}\n")
    return [part.partition("```")[0] for part in parts[1:]]


def documented_section(plugin):
    return yaml.safe_load(documented(plugin, "yaml")[0])["plugins"][plugin]


def issues(roundup, word):
    query = {"title": word, "@fields": "title,creator", "@verbose": "2"}
    answer = direct.get(
        f"{roundup.direct}/rest/data/issue", params=query, auth=("admin", "admin-password")
    )
    return answer.raise_for_status().json()["data"]["collection"]


def http(roundup):
    section = documented_section("http")
    tracker = section["tracker"]
    tracker["url"] = f"{roundup.proxy.url}/rest"
    tracker["headers"] |= {"Origin": roundup.proxy.url, "Referer": f"{roundup.proxy.url}/"}
    tracker["auth"] = {"username": "sales", "password": "sales-password"}
    return Case(
        "http",
        section,
        "tracker.issue.create",
        lambda word: {"ticket": word, "title": f"Printer {word}"},
        lambda payload: len(issues(roundup, payload["ticket"])),
        roundup.proxy,
    )


def browser(roundup):
    """With a saved session, which spares each of a drill's many browsers its login."""
    form = {"@action": "login", "__login_name": "sales", "__login_password": "sales-password"}
    with httpx2.Client(trust_env=False, timeout=60) as client:
        client.post(roundup.proxy.url, data=form, headers={"origin": roundup.proxy.url})
        [session] = client.cookies.jar
    cookie = {"name": session.name, "value": session.value, "domain": "127.0.0.1", "path": "/"}
    saved = roundup.folder / "session.json"
    saved.write_text(json.dumps({"cookies": [cookie], "origins": []}))
    section = documented_section("browser")
    section["tracker"] |= {
        "url": roundup.proxy.url,
        "chromium": lean_chromium(),
        "sandbox": False,  # It cannot start as root, nor in most containers.
        "accounts": {"sales": {"storage_state": str(saved)}},
    }
    return Case(
        "browser",
        section,
        "tracker.issue.file",
        lambda word: {"account": "sales", "ticket": word, "title": f"Printer {word}"},
        lambda payload: len(issues(roundup, payload["ticket"])),
        roundup.proxy,
    )


def remote(agent):
    section = yaml.safe_load((EXAMPLE / "onceward.yaml").read_text())["plugins"]["remote"]
    section["agent"] |= {"url": agent.proxy.url, "auth": {"bearer": AGENT_TOKEN}}

    def count(payload):
        entries = map(json.loads, agent.ledger.read_text().splitlines())
        kinds = [it["kind"] for it in entries if it["order"] == payload["order"]]
        return {kind: kinds.count(kind) for kind in kinds}

    def sample(word):
        return {"order": word, "customer": word, "credits": 30, "report": "weekly"}

    return Case("remote", section, "reports.order.fulfil", sample, count, agent.proxy)


def stripe_api(stripe, method, path, **fields):
    where = {"params" if method == "GET" else "data": fields}
    answer = direct.request(method, f"{stripe.direct}/v1/{path}", auth=("sk_test_0", ""), **where)
    return answer.raise_for_status().json()


def payment(stripe):
    def sample(word):
        customer = stripe_api(stripe, "POST", "customers")["id"]
        card = {"payment_method": "pm_card_visa", "amount": 500, "currency": "eur"}
        return {"reference": word, "customer": customer, **card}

    def count(payload):
        listed = stripe_api(
            stripe, "GET", "payment_intents", customer=payload["customer"], limit=999
        )
        return sum(it["status"] == "succeeded" for it in listed["data"])

    section = {"url": stripe.proxy.url, "api_key": "sk_test_replay"}
    return Case("stripe", section, "stripe.payment.create", sample, count, stripe.proxy)


def refund(stripe):
    def sample(word):
        card = {"payment_method": "pm_card_visa", "amount": 500, "currency": "eur"}
        paid = stripe_api(stripe, "POST", "payment_intents", confirm="true", **card)
        return {"reference": word, "payment_intent": paid["id"], "amount": 100}

    def count(payload):
        listed = stripe_api(stripe, "GET", "refunds", payment_intent=payload["payment_intent"])
        return len(listed["data"])

    # This key gets no replay, so only the listing stands between a lost reply and a duplicate.
    section = {"url": stripe.proxy.url, "api_key": "sk_test_plain"}
    return Case("stripe", section, "stripe.refund.create", sample, count, stripe.proxy)


def email(servers):
    local = {"host": "127.0.0.1", "security": "none"}
    login = {"username": mail.USER, "password": mail.PASSWORD, "mailbox": "INBOX"}
    section = {
        "sender": mail.USER,
        "smtp": local | {"port": servers.proxy.port},
        "imap": local | login | {"port": servers.imap_port},
    }
    return Case(
        "email",
        section,
        "email.message.send",
        lambda word: {"reference": word, "to": f"{word}@example.org", "subject": "Hi", "text": "."},
        lambda payload: sum(payload["to"] in it.rcpt_tos for it in servers.envelopes),
        servers.proxy,
    )


def collection(radicale, kind):
    """The path of a new calendar or address book."""
    path = f"/agent/{secrets.token_hex(6)}/"
    space = "caldav" if kind == "calendar" else "carddav"
    body = (
        '<mkcol xmlns="DAV:"><set><prop><resourcetype><collection/>'
        f'<{kind} xmlns="urn:ietf:params:xml:ns:{space}"/></resourcetype></prop></set></mkcol>'
    )
    dav(radicale, "MKCOL", path, body).raise_for_status()
    return path


def dav(radicale, method, path, content=None):
    return direct.request(method, radicale.direct + path, content=content, auth=("agent", "any"))


def held(radicale, case):
    """What the case's collection holds, as another parser than ours reads it."""
    text = dav(radicale, "GET", httpx2.URL(case.section["url"]).path).raise_for_status().text
    things = list(vobject.readComponents(text))
    return things[0].contents.get("vevent", []) if case.plugin == "calendar" else things


def _dav_section(radicale, kind):
    url = radicale.proxy.url + collection(radicale, kind)
    return {"url": url, "auth": {"username": "agent", "password": "dav-password"}}


def calendar(radicale):
    times = {"start": "2027-03-01T10:00:00+01:00", "end": "2027-03-01T10:30:00+01:00"}
    case = Case(
        "calendar",
        _dav_section(radicale, "calendar"),
        "calendar.event.book",
        lambda word: {"reference": word, "summary": word, **times},
        lambda payload: sum(it.summary.value == payload["summary"] for it in held(radicale, case)),
        radicale.proxy,
    )
    return case


def contacts(radicale):
    def count(payload):
        """Saves, not cards, since a repeated save would leave one card too."""
        cards = [it for it in held(radicale, case) if it.fn.value == payload["name"]]
        return sum(len(it.x_onceward_keys.value.split()) for it in cards)

    def sample(word):
        return {"reference": word, "contact": word, "name": word, "email": f"{word}@example.org"}

    section = _dav_section(radicale, "addressbook")
    case = Case("contacts", section, "contacts.contact.save", sample, count, radicale.proxy)
    return case


def sms(twilio):
    section = {
        "url": twilio.proxy.url,
        "account_sid": twilio_stand_in.ACCOUNT,
        "auth_token": twilio_stand_in.TOKEN,
        "sender": "+15005550006",
        "callback_url": "https://127.0.0.1/v1/callbacks/sms",  # Signed, and never called.
    }
    return Case(
        "sms",
        section,
        "sms.message.send",
        lambda word: {"reference": word, "to": "+15005550010", "text": word},
        lambda payload: sum(it["Body"] == payload["text"] for it in twilio.messages),
        twilio.proxy,
        twilio.callback,
    )


def webhook(receiver, deduplicates=False):
    taken = receiver.taken = []

    def answer(request):
        try:
            message = Webhook(WEBHOOK_SECRET).verify(request.body, request.headers)
        except WebhookVerificationError:
            return 401, b""
        id = request.headers["webhook-id"]
        if not (deduplicates and any(it["id"] == id for it in taken)):
            taken.append(message | {"id": id})
        return 204, b""

    receiver.answer = answer
    endpoint = {
        "url": f"{receiver.proxy.url}/hooks",
        "secret": WEBHOOK_SECRET,
        "key_window": 86400 if deduplicates else None,
        "actions": {"invoice.paid": {"key": "invoice"}},
    }
    return Case(
        "webhook",
        {"billing": endpoint},
        "invoice.paid",
        lambda word: {"invoice": word},
        lambda payload: sum(it["data"]["invoice"] == payload["invoice"] for it in taken),
        receiver.proxy,
    )


def deduplicated_webhook(receiver):
    return webhook(receiver, deduplicates=True)


SERVER_OF = {
    http: "roundup",
    remote: "agent",
    payment: "stripe",
    refund: "stripe",
    email: "mail",
    calendar: "radicale",
    contacts: "radicale",
    sms: "twilio",
    browser: "roundup",
    webhook: "scripted",
    deduplicated_webhook: "scripted",
}
