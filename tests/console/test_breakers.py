"""Operators can see whose breaker is open, and nobody else can."""

import json

import httpx2

from tests.console.desk import SETTINGS, Desk, bearer
from tests.support.provider import Act

NAME = "<b>acme</b>"


def test_the_console_and_the_command_line_name_a_braked_scope_and_metrics_do_not(fleet, provider):
    fleet.settings |= SETTINGS | {"limits": {"*": {"breaker_failures": 1, "breaker_cooldown": 600}}}
    with httpx2.Client(trust_env=False, timeout=60) as http:
        desk = Desk(fleet, provider, http)
        desk.acts["refused"] = Act(status=429)
        failed = desk.propose("shop.order.charge", "refused", customer=NAME)
        fleet.until(lambda: "breaker opened" in desk.sidecar.log)
        rows = map(json.loads, desk.command("breakers", "--json").splitlines())
        assert [it["holds"] for it in rows] == ["nothing", "scope"]
        assert "may be down" in http.get(f"{desk.url}/pauses", headers=bearer("on-call")).text
        desk.until(desk.propose("shop.order.charge", "served"), "succeeded")

        def metrics():
            return http.get(f"{desk.sidecar.url}/metrics").text

        fleet.until(lambda: "onceward_breaker_open{" not in metrics())
        assert 'onceward_scope_breakers_open{provider="acquirer"} 1.0' in metrics()
        assert "acme" not in metrics() + desk.sidecar.log
        fleet.until(lambda: "that scope's breaker is open" in desk.view(failed)["reason"])
        assert provider.applied() == {"served": 1}

        listed = json.loads(desk.command("breakers", "--json"))
        assert (listed["scope"], listed["action"]) == (NAME, failed)
        assert NAME in desk.command("breakers")
        assert "&lt;b&gt;acme" in http.get(f"{desk.url}/pauses", headers=bearer("on-call")).text
        other_type = http.get(f"{desk.url}/pauses", headers=bearer("payouts")).text
        assert "Nothing is paused" in other_type
        assert "acme" not in other_type
        homes = [http.get(f"{desk.url}/", headers=bearer(it)).text for it in ("on-call", "payouts")]
        assert ["A breaker is open</b> at acquirer" in it for it in homes] == [True, False]

        desk.command("cancel", failed, "--why", "they left")
        desk.until(failed, "canceled")
        desk.command("erase", "--scope", NAME, "--why", "they asked", "--yes")
        assert json.loads(desk.command("breakers", "--json"))["scope"] is None
