"""Start-up: the docs' examples are valid, and mistakes are named. Nothing here is ever sent."""

import json
import re
import subprocess
import sys

import pytest

from onceward.core.identity import fields_text
from onceward.errors import SetupError
from onceward.plugins.catalog import Catalog
from onceward.plugins.configured import Configuration, Plugin
from onceward_handlers import entries
from tests.handlers import cases
from tests.support.sidecars import environment

PLUGINS = {name: it for name, it in vars(entries).items() if isinstance(it, Plugin)}
GONE = object()
CALL = "tracker/actions/tracker.issue.create"
FORM = "tracker/actions/tracker.issue.file"


@pytest.fixture(autouse=True)
def secrets_of_the_docs(monkeypatch):
    for name in PLUGINS:
        for variable in re.findall(r"\{env: (\w+)\}", cases.documented(name, "yaml")[0]):
            monkeypatch.setenv(variable, cases.WEBHOOK_SECRET)


def catalog(name, place="", value=None):
    """The documented section, with one value changed."""
    section = within = cases.documented_section(name)
    if name == "browser":
        section["tracker"]["chromium"] = sys.executable  # Any program will do, as none is started.
    if place:
        *parents, last = place.split("/")
        for parent in parents:
            within = within[parent]
        within.pop(last) if value is GONE else within.update({last: value})
    return Catalog(PLUGINS.values(), Configuration({name: section}, "onceward.yaml"))


@pytest.mark.parametrize("name", PLUGINS)
def test_the_documented_configuration_admits_the_documented_events(name):
    handlers, events = catalog(name).handlers, list(map(json.loads, cases.documented(name, "json")))
    assert {it["type"] for it in events} == set(handlers)
    for event in events:
        handler = handlers[event["type"]]
        handler._payload.load(json.dumps(event["data"]).encode())
        assert fields_text(event["data"], handler._rule.key, "key")
        assert handler._schema["type"] == "object"


@pytest.mark.parametrize(
    ("name", "place", "value", "said"),
    [
        ("http", "tracker/url", "http://tracker.example.com", "tracker: .*not encrypted"),
        ("http", "tracker/url", "https://${data.title}/", "tracker.url: .*fixed URL"),
        ("http", "tracker/url", "https://me:hunter22@example.com", "tracker.url: .*credentials"),
        (
            "remote",
            "agent/proxy",
            "http://proxy.example.com",
            "agent: .*not encrypted, and proxy is elsewhere",
        ),
        ("http", "tracker/ca_file", "missing.pem", "tracker.ca_file: .*missing.pem"),
        ("http", "tracker/auth", {"bearer": "hunter22\n"}, "auth.bearer: .*one line"),
        ("http", "tracker/headers/X-Title", "${data.title}", "tracker: .*headers uses"),
        ("http", f"{CALL}/settle", GONE, "create.settle: Field required"),
        ("http", f"{CALL}/key", "priority", "create: .*priority is not one"),
        ("http", f"{CALL}/key_window", 5, "create: .*longer than timeout"),
        ("http", f"{CALL}/statuses", {500: "not_applied"}, "statuses: .*500 can come"),
        ("http", f"{CALL}/fields/title", {"type": "string", "pattern": "(?=a)"}, "title.pattern"),
        ("http", f"{CALL}/request/path", "${data.title}", "request.path: .*starts with /"),
        ("http", f"{CALL}/request/headers", {"A": "${data.title}"}, "request: .*headers uses"),
        ("http", f"{CALL}/request/json", {"a": "${data.titel}"}, "create: .*uses ..data.titel"),
        ("http", f"{CALL}/request/json", {"a": "b"}, "create: .*must carry ..key"),
        ("http", f"{CALL}/lookup/pages", GONE, "lookup: .*items and pages"),
        ("http", f"{CALL}/lookup/contains", GONE, "lookup: .*compare a field"),
        ("http", f"{CALL}/lookup/pages", {"by": "number", "parameter": "p"}, "needs `first`"),
        ("http", f"{CALL}/lookup", {"path": "/${key}", "sparse": True}, "sparse needs items"),
        ("remote", "agent/actions", {"a": {"steps": []}}, "agent.actions.a.steps: "),
        ("stripe", "api_key", {"env": "NO_SUCH_VARIABLE"}, "api_key: .*NO_SUCH_VARIABLE"),
        ("email", "smtp/security", "none", "smtp: .*insecure: true"),
        ("email", "imap/password", "hunter22é", "imap: .*line of ASCII"),
        ("email", "depends_on", "crm:${data.customer}", "depends_on uses"),
        ("calendar", "passwrod", "hunter22", "calendar.passwrod: Extra"),
        ("contacts", "required", ["age"], "contacts.required.0: "),
        ("sms", "sender", 15005550006, "sms.sender: "),
        ("sms", "callback_url", "https://example.com/?a=b", "callback_url: .*query"),
        ("sms", "callback_url", "https://my_hooks.example.com/", "callback_url: .*underscore"),
        ("contacts", "surface", {"url": "https://example.com", "settle": 1}, "settle: Extra"),
        ("browser", "tracker/chromium", "no-such-browser", "tracker.chromium: .*cannot find"),
        ("browser", f"{FORM}/form/fill", {}, "file: .*must enter ..key"),
        ("webhook", "billing/secret", "hunter22", "billing.secret.0: .*24 bytes"),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_field(name, place, value, said):
    with pytest.raises(SetupError, match=said) as refused:
        catalog(name, place, value)
    assert str(refused.value).startswith(f"onceward.yaml: plugins.{name}")
    assert "hunter22" not in str(refused.value)


@pytest.mark.parametrize(
    ("name", "module"), [("stripe", "stripe"), ("email", "aiosmtplib"), ("browser", "playwright")]
)
def test_a_missing_extra_is_named(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"pip install '\.\[{name}\]'"):
        catalog(name)


@pytest.mark.slow
def test_the_entry_points_load_no_handler_until_it_is_configured():
    script = (
        "import sys\n"
        "from onceward.plugins import catalog, configured\n"
        "catalog = catalog.load([], configured.Configuration({}))\n"
        "print(*sorted(catalog._plugins), *catalog.handlers)\n"
        "print(*[it for it in sys.modules if it.startswith(('onceward_handlers.', 'httpx2'))])"
    )
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment({}))
    assert said.splitlines() == [" ".join(sorted(PLUGINS)), "onceward_handlers.entries"]


def test_a_path_may_start_at_the_home_folder(monkeypatch, certificate):
    monkeypatch.setenv("HOME", str(certificate.ca_file.parent))
    assert catalog("http", "tracker/ca_file", "~/ca.pem").handlers
    assert catalog("browser", "tracker/accounts", {"a": {"storage_state": "~/ca.pem"}}).handlers
    with pytest.raises(SetupError, match="is not a file"):
        catalog("browser", "tracker/accounts", {"a": {"storage_state": "~/absent"}})
    with pytest.raises(SetupError, match="home folder ~no-such-user"):
        catalog("http", "tracker/ca_file", "~no-such-user/ca.pem")
