"""The `browser` handler, in Chromium: against Roundup, and against pages that misbehave."""

import asyncio
import gc
import time

import pytest

from onceward_handlers.browser.config import Site
from onceward_handlers.browser.network import Network
from tests.handlers import cases
from tests.handlers.servers.running import Scripted
from tests.support.chromium import lean_chromium

pytestmark = pytest.mark.servers

HTML = {"content-type": "text/html"}
FORM = "<form method=post><input name=a><button>Save</button></form>"
SAVED = (200, b"<p id=done>Saved</p>", HTML)
PLAIN_FORM = "<form method=post><input name=a><button>Save</button></form>"
ONE = {"account": "sales", "id": "1"}


async def submit(sidecar, case, payload):
    return await sidecar.run(await sidecar.submit(case.type, payload))


async def test_it_logs_in_and_types_text_as_it_is_but_only_in_the_accounts_own_lane(roundup):
    case = cases.browser(roundup)
    account = {"username": "sales", "password": "sales-password"}
    case.section["tracker"]["accounts"] = {"sales": account}
    payload = case.fresh(note="Line one\nLine two")
    payload["title"] += ' "><script>alert(1)</script> &status=8 ${key} é'
    elsewhere = case.fresh(account="support")
    async with case.sidecar() as sidecar:
        waiting = await sidecar.submit(case.type, elsewhere)
        action = await submit(sidecar, case, payload)
        assert ((await sidecar.get(waiting)).state, case.count(elsewhere)) == ("pending", 0)
    [issue] = cases.issues(roundup, payload["ticket"])
    assert issue["title"] == f"{payload['title']} [{action.effects[0]['key']}]"
    assert issue["creator"]["username"] == "sales"
    assert f"issue {issue['id']} created" in action.result["text"]


async def test_the_history_is_read_through_its_pages(roundup):
    case, api = cases.browser(roundup), cases.http(roundup)
    payload = case.fresh()
    for _ in range(2):
        await api.run(api.fresh(title=payload["ticket"]))
    history = case.section["tracker"]["actions"][case.type]["history"]
    history["query"] |= {"title": "${data.ticket}", "@pagesize": 1, "@sort": "id"}
    case.proxy.lose_reply()
    action = await case.run(payload)
    assert action.effects[0]["key"] in action.result["text"]
    assert (action.effects[0]["sends"], case.count(payload)) == (1, 3)


async def test_the_sites_own_refusal_fails_the_action(roundup):
    case = cases.browser(roundup)
    case.section["tracker"]["actions"][case.type]["form"]["select"] = {}
    payload = case.fresh()
    action = await case.run(payload)
    assert (action.state, action.effects[0]["sends"], case.count(payload)) == ("failed", 1, 0)
    assert "priority not supplied" in action.reason


def site(server, form_page, answer, **more):
    """A site that is always logged in, with an empty list at /history."""
    pages = {"/form": f"<p id=me></p>{form_page}", "/history": "<table></table>"}

    def serve(request):
        page = pages.get(request.path, "<p id=me></p><p id=done>Saved</p>")
        return answer if request.method != "GET" else (200, page.encode(), HTML)

    server.answer = serve
    form = {"path": "/form", "fill": {"input": "${key}"}, "click": "button", "applied": "#done"}
    section = {
        "url": server.url,
        "chromium": lean_chromium(),
        "sandbox": False,
        "logged_in": "#me",
        "login": {"path": "/login", "username": "#u", "password": "#p", "click": "#go"},
        "accounts": {"sales": {"username": "sales", "password": "sales-password"}},
        "actions": {"save": {"fields": {"id": "string"}, "key": "id", "settle": 1, "form": form}},
    }
    section["actions"]["save"] |= more
    return cases.Case("browser", {"site": section}, "save", dict, len, server.proxy)


async def test_a_page_gets_one_write_out_and_none_to_another_host(scripted, bystander):
    page = f"""<img src="{bystander.url}/pixel"><input><button>Save</button><script>
      const post = (url) => fetch(url, {{method: "POST", body: "x"}});
      new WebSocket("ws://127.0.0.1:{bystander.port}");
      document.querySelector("input").oninput = () => post("/autosave");
      document.querySelector("button").onclick = async () => {{
        await Promise.allSettled([post("{bystander.url}/form"), post("/form"), post("/form")]);
        document.body.innerHTML = "<p id=done>Saved</p>";
      }};</script>"""
    action = await site(scripted, page, (200, {})).run(ONE)
    assert (action.state, [it.path for it in scripted.writes]) == ("succeeded", ["/form"])


@pytest.mark.parametrize("ending", ["a lost reply", "a redirect that keeps the method"])
async def test_chromium_never_sends_a_scripts_write_itself(scripted, ending):
    """It would send a held request when the page closes, and a PUT again after a 302."""
    page = """<input><button>Save</button><script>
      document.querySelector("button").onclick = async () => {
        await fetch("/form", {method: "PUT", body: "x"}).catch(() => {});
        document.body.innerHTML = "<p id=done>Saved</p>";
      };</script>"""
    case = site(scripted, page, (500, {}) if "lost" in ending else (302, b"", {"location": "/b"}))
    action = await case.run(ONE)
    assert action.state == ("unknown" if "lost" in ending else "succeeded")
    assert [it.path for it in scripted.writes] == ["/form"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_chromium_reaches_nothing_without_the_sidecar(scripted, monkeypatch, host):
    """As when the sidecar is killed, and Chromium lets go of what was held."""
    monkeypatch.setattr(Network, "serve_reads", lambda _, it: it.new_browser_cdp_session())
    case = site(scripted, FORM, SAVED)
    case.section["site"]["url"] = f"http://{host}:{scripted.port}"
    action = await case.run(ONE, max_attempts=1)
    assert ("ERR_NAME_NOT_RESOLVED" in action.reason, scripted.requests) == (True, [])


async def test_neither_a_page_that_is_left_nor_a_worker_saves_a_draft(scripted):
    page = """<script>
      const save = `fetch("${location.origin}/draft", {method: "POST", keepalive: true})`;
      onpagehide = () => { navigator.sendBeacon("/draft", "x"); eval(save); };
      const code = `onconnect = (it) => ${save}.finally(() => it.ports[0].postMessage(""))`;
      new SharedWorker(URL.createObjectURL(new Blob([code]))).port.onmessage = () => {
        document.querySelector("button").disabled = false;
      };</script>"""
    action = await site(scripted, FORM.replace("<button", "<button disabled") + page, SAVED).run(
        ONE
    )
    assert (action.state, [it.path for it in scripted.writes]) == ("succeeded", ["/form"])


async def test_reads_keep_their_cookies_and_go_only_to_the_named_origins(scripted, bystander):
    with Scripted(lambda _: (200, b"fetch('/rows', {method: 'POST'}).then(ready)")) as library:
        page = f"""<img src=/away><script>
          const ready = () => document.body.insertAdjacentHTML("beforeend", "{FORM}");
          </script><script src="{library.url}/library.js"></script>"""
        case = site(scripted, page, SAVED)
        case.section["site"] |= {"also_load_from": [library.url], "reads_by_post": ["/rows"]}
        serve = scripted.answer

        def with_redirects(request):
            if request.path == "/away":
                return 302, b"", {"location": bystander.url}
            if "cookie" not in request.headers:
                return 302, b"", {"location": "/form", "set-cookie": "seen=1; HttpOnly"}
            return serve(request)

        scripted.answer = with_redirects
        assert (await case.run(ONE, max_attempts=1)).state == "succeeded"
    writes = [(it.path, it.headers["cookie"]) for it in scripted.writes]
    assert writes == [("/rows", "seen=1"), ("/form", "seen=1")]


async def test_it_logs_in_at_another_origin_and_comes_back(scripted):
    def identity_provider(request):
        if request.method == "GET":
            return 200, b"<form method=post><input id=u><input id=p name=p><button id=go>", HTML
        assert request.body == b"p=sales-password"
        return 303, b"", {"location": f"{scripted.url}/back"}

    with Scripted(identity_provider) as other:
        elsewhere = f"http://localhost:{other.port}"
        case = site(scripted, FORM, SAVED)
        case.section["site"]["also_load_from"] = [elsewhere]
        serve = scripted.answer

        def guarded(request):
            if request.path == "/back":
                return 302, b"", {"location": "/", "set-cookie": "in=1; SameSite=Lax; HttpOnly"}
            logged_in = request.headers.get("cookie") == "in=1"
            return serve(request) if logged_in else (302, b"", {"location": elsewhere})

        scripted.answer = guarded
        assert (await case.run(ONE, max_attempts=1)).state == "succeeded"
    assert (len(other.writes), len(scripted.writes)) == (1, 1)
    assert not any("cookie" in it.headers for it in other.requests)


async def test_pages_are_loaded_by_the_configured_trust(scripted, certificate):
    with Scripted(tls=certificate.context) as server:
        server.proxy = None
        case = site(server, FORM, SAVED)
        action = await case.run(ONE, max_attempts=1)
        assert (action.effects[0]["state"], server.requests) == ("not_applied", [])
        assert "CERTIFICATE_VERIFY_FAILED" in action.reason
        case.section["site"]["ca_file"] = certificate.ca_file
        assert (await case.run(ONE)).state == "succeeded"


async def test_it_starts_again_after_playwrights_driver_has_died(scripted, monkeypatch, caplog):
    case, drivers, start = site(scripted, FORM, SAVED), [], asyncio.create_subprocess_exec

    async def noted(*command, **options):
        drivers.append(await start(*command, **options))
        return drivers[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noted)
    async with case.sidecar() as sidecar:
        assert (await submit(sidecar, case, ONE)).state == "succeeded"
        drivers[0].kill()
        assert (await submit(sidecar, case, ONE | {"id": "2"})).state == "succeeded"
    assert (len(drivers), len(scripted.writes)) == (2, 2)
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_307_is_not_posted_again_and_a_logged_out_history_proves_nothing(scripted):
    history = {"path": "/history", "ready": "table", "rows": "tr"}
    case = site(scripted, FORM, (307, b"", {"location": "/again"}), history=history)
    case.section["site"]["login"]["password"] = "table"  # So the page is soon known for what it is.
    action = await case.run(ONE, backoff=300)
    assert (action.state, len(scripted.writes)) == ("unknown", 1)
    assert "cannot open /history" in action.reason


def refusing(case):
    case.section["site"]["actions"]["save"]["form"]["rejected"] = "#refused"
    return case


async def test_only_a_message_that_is_visible_counts(scripted):
    page = "<form method=post><input name=a><button>Save</button></form><p id=refused hidden>"
    answer = b"<p id=refused>No room</p><p id=done hidden>Saved</p>"
    case = refusing(site(scripted, page, (200, answer, HTML)))
    action = await case.run(ONE)
    assert (action.state, len(scripted.writes)) == ("failed", 1)
    assert "No room" in action.reason


async def test_a_refusal_is_not_read_from_half_a_page(scripted):
    page = "<form method=post><input name=a><button>Save</button></form>"
    answer = b"<p id=refused>Quoted text</p><script src=/late.js></script><p id=done>Saved</p>"
    case = refusing(site(scripted, page, (200, answer, HTML)))
    serve = scripted.answer

    def with_a_slow_script(request):
        if request.path == "/late.js":
            time.sleep(1)
        return serve(request)

    scripted.answer = with_a_slow_script
    assert (await case.run(ONE)).state == "succeeded"


@pytest.mark.parametrize("sign", ["done", "refused"])
async def test_a_message_from_before_the_click_stops_the_send(scripted, sign):
    page = f"<form method=post><input><button></button></form><p id={sign}>An old message</p>"
    case = refusing(site(scripted, page, (200, {})))
    action = await case.run(ONE, max_attempts=1)
    assert (action.effects[0]["state"], scripted.writes) == ("not_applied", [])
    assert "matches before the click" in action.reason


@pytest.mark.parametrize("failure", [None, (500, b"", HTML)])
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_history_whose_rows_did_not_load_proves_nothing(scripted, failure, method):
    history = {"path": "/history", "ready": "table", "rows": "tr"}
    case = site(scripted, PLAIN_FORM, (500, {}), timeout=18, history=history)
    case.section["site"]["reads_by_post"] = ["/rows"]
    page = f"""<p id=me></p><script>fetch("/rows", {{method: "{method}"}}).catch(() => null)
      .then(() => document.body.append(document.createElement("table")))</script>"""
    serve = scripted.answer

    def answer(request):
        if request.path == "/rows" and failure is None:
            raise OSError  # The server hangs up.
        pages = {"/history": (200, page.encode(), HTML), "/rows": failure}
        return pages.get(request.path) or serve(request)

    scripted.answer = answer
    action = await case.run(ONE, max_attempts=2, backoff=300, reconcile_budget=600)
    assert [it.path for it in scripted.writes if it.path != "/rows"] == ["/form"]
    assert action.state == "unknown"
    assert "could not read /rows" in action.reason


async def test_a_cookie_that_is_not_ascii_does_not_disable_its_account(scripted):
    page = PLAIN_FORM + r"<script>document.cookie = 'city=Z\u00fcrich'</script>"
    case = site(scripted, page, (200, b"<p id=done>Saved</p>", HTML))
    async with case.sidecar(max_attempts=1) as sidecar:
        for id in "12":
            action = await sidecar.run(await sidecar.submit(case.type, ONE | {"id": id}))
            assert action.state == "succeeded"
    assert len(scripted.writes) == 2


def with_history(server, pages, answer=(500, {}), **history):
    """`pages` gives a page or a whole reply by path, with KEY for the key that was searched for."""
    history = {"path": "/history", "query": {"q": "${key}"}, "ready": "ul", "rows": "li"} | history
    case = site(server, PLAIN_FORM, answer, timeout=18, history=history)
    serve = server.answer

    def reply(request):
        page = pages.get(request.path)
        page = page(request) if callable(page) else page
        if isinstance(page, str):
            page = page.replace("KEY", request.query.get("q", ""))
            return 200, f"<p id=me></p>{page}".encode(), HTML
        return page or serve(request)

    server.answer = reply
    return case


async def run_once_more_at_most(case):
    return await case.run(ONE, max_attempts=2, backoff=300, reconcile_budget=1)


def submissions(server):
    return [it for it in server.writes if it.path == "/form"]


OTHERS = "<ul><li>Another entry</ul>"
OLD = HTML | {"age": "86400"}
OLD_SCRIPT = OLD | {"content-type": "text/javascript"}


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (OTHERS + "<script>fetch('/query', {method: 'POST'})</script>", "read /query"),
        (OTHERS + "<script>fetch('ELSEWHERE/rows')</script>", "also_load_from"),
        (OTHERS + "<script src=ELSEWHERE/rows.js></script>", "/rows.js"),
        (OTHERS + "<script>fetch('/cached')</script>", "Age: 86400"),
        (OTHERS + "<script>fetch('/labelled')</script>", "Age: 86400"),
        ((200, f"<p id=me></p>{OTHERS}".encode(), OLD), "Age: 86400"),
        ("<ul></ul>", "shows no rows"),
        (OTHERS + "<div>KEY</div>", "outside its rows"),
        ("<ul><li>Nothing found for KEY</ul>", "repeats the search"),
    ],
)
async def test_a_history_that_may_be_wrong_proves_nothing(scripted, bystander, page, cause):
    page = page.replace("ELSEWHERE", bystander.url) if isinstance(page, str) else page
    cached = {"/cached": (200, b"[]", OLD), "/labelled": (200, b"[]", OLD_SCRIPT)}
    case = with_history(scripted, {"/history": page} | cached)
    action = await run_once_more_at_most(case)
    assert (action.state, len(scripted.writes)) == ("unknown", 1)
    assert cause in action.reason


@pytest.mark.parametrize("page", [OTHERS, "<ul></ul><p class=none>Nothing found for KEY</p>"])
async def test_other_rows_or_the_sites_own_word_prove_absence(scripted, bystander, page):
    """A cached form or script, and a picture that is blocked, take nothing from that."""
    page += f"<script src=/app.js></script><img src={bystander.url}/logo.png>"
    pages = {"/history": page, "/app.js": (200, b"0", OLD_SCRIPT)}
    case = with_history(scripted, pages, empty=".none")
    form = (200, f"<p id=me></p>{PLAIN_FORM}".encode(), OLD)
    pages["/form"] = lambda request: form if request.method == "GET" else None
    await run_once_more_at_most(case)
    assert len(scripted.writes) == 2


def filed(server):
    return "".join(f"<li>{it.body.decode()}" for it in submissions(server))


@pytest.mark.parametrize(
    "rest",
    [
        "<a rel=next href=/rest>More</a>",
        """<script>onload = () => fetch("/rest").then((it) => it.text())
          .then((it) => document.querySelector("ul").innerHTML = it)</script>""",
    ],
)
async def test_the_rest_of_a_history_is_read(scripted, rest):
    pages = {"/history": OTHERS + rest, "/rest": lambda _: f"<ul>{filed(scripted)}</ul>"}
    action = await run_once_more_at_most(with_history(scripted, pages))
    assert (action.state, len(scripted.writes)) == ("succeeded", 1)


async def test_an_error_message_does_not_fail_what_the_history_shows(scripted):
    pages = {"/history": lambda _: f"<ul>{filed(scripted)}</ul>"}
    case = with_history(scripted, pages, (200, b"<p id=refused>Could not notify</p>", HTML))
    assert ((await refusing(case).run(ONE)).state, len(scripted.writes)) == ("succeeded", 1)


LOGIN = b"<p id=done>Please log in</p><input id=p type=password>"
WAITS = "fetch('/form', {method: 'POST'}).finally(done)"


@pytest.mark.parametrize(
    ("script", "answer", "cause"),
    [
        ("", (200, LOGIN, HTML), "login form"),
        (WAITS, (200, LOGIN, HTML), "login form"),
        (WAITS, (302, b"", {"location": "/login"}), "logged out"),
        (WAITS, (422, {}), "after HTTP 422"),
        (f"done(); {WAITS}", (200, {}), "before the site had answered"),
    ],
)
async def test_a_success_that_the_answer_does_not_bear_out_is_none(scripted, script, answer, cause):
    page = f"""<input><button onclick="{script}">Save</button><script>
      const done = () => document.body.insertAdjacentHTML("beforeend", "<p id=done>Saved</p>")
      </script>"""
    case = site(scripted, page if script else PLAIN_FORM, answer)
    serve = scripted.answer
    scripted.answer = lambda it: (
        (200, LOGIN, HTML) if it.method == "GET" and scripted.writes else serve(it)
    )
    action = await case.run(ONE)
    assert (action.state, len(scripted.writes)) == ("unknown", 1)
    assert cause in str(action.history)


async def test_a_form_that_saves_by_a_read_is_not_sent_again(scripted):
    case = site(scripted, FORM.replace("method=post", "action=/save"), SAVED, timeout=12)
    action = await case.run(ONE)
    assert (action.state, sum(it.path == "/save" for it in scripted.requests)) == ("unknown", 1)


async def test_text_that_its_field_would_cut_is_not_sent(scripted):
    case = site(scripted, FORM.replace("name=a", "name=a maxlength=31"), SAVED)
    action = await case.run(ONE, max_attempts=1)
    assert ("cut its text short" in action.reason, scripted.writes) == (True, [])


def test_another_origin_must_be_encrypted_too(scripted):
    section = site(scripted, FORM, SAVED).section["site"]
    section["also_load_from"] = ["http://login.example.com"]
    with pytest.raises(ValueError, match="not encrypted"):
        Site.model_validate(section)
    Site.model_validate(section | {"insecure": True})
