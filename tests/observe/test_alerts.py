import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.prometheus import tool

ROOT = Path(__file__).parents[2]
RULES = ROOT / "monitoring" / "alerts.yaml"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}

# One sample a minute. The trouble begins in minute 20.
RISES, BORN = "0x19 1x40", "_x20 1x40"
AGE = 'oldest_action_age_seconds{consequence="%s",state="%s"}'

# The alert, a series, its values in trouble, and the minute in which the alert must first fire.
CASES = [
    ("TwoActiveReleases", 'refused_writes_total{constraint="second_release"}', RISES, 20),
    ("TwoActiveReleases", 'refused_writes_total{constraint="second_release"}', BORN, 20),
    ("TwoActiveReleases", "releases_consumed_twice_total", RISES, 20),
    ("DuplicateEffect", "duplicates_total", RISES, 20),
    ("DuplicateEffect", "duplicates_total", BORN, 20),
    ("TerminalActionRunnable", 'refused_writes_total{constraint="terminal"}', RISES, 20),
    ("TerminalActionRunnable", 'refused_writes_total{constraint="second_receipt"}', BORN, 20),
    ("DataLost", 'alarms_total{code="store_lost"}', BORN, 20),
    ("DataLost", 'alarms_total{code="offsets_lost"}', RISES, 20),
    ("JournalGrowing", 'alarms_total{code="checkpoint_failed"}', "0x19 3 6x39", 21),
    ("NoticesFailing", 'alarms_total{code="notice_failed"}', BORN, 20),
    ("StoreDown", "store_up", "1x19 0x40", 22),
    ("KafkaUnreadable", 'alarms_total{code="partition_unreadable"}', BORN, 20),
    ("OutboxStuck", "outbox_age_seconds", "0x19 0+60x40", 25),
    ("ClockSkew", "clock_skew_exceeded", RISES, 22),
    ("FallingBehind", "consumer_lag", "500x19 20000x40", 30),
    ("FallingBehind", "intake_paused", RISES, 30),
    ("StuckWork", 'alarms_total{code="stuck_work"}', BORN, 20),
    ("EventLoopBlocked", "event_loop_blocks_total", BORN, 20),
    ("UnknownOutcome", AGE % ("high", "unknown"), "0x19 0+60x40", 26),
    ("ActionStalled", 'actions{state="stalled"}', RISES, 20),
    ("ActionWaiting", AGE % ("low", "unknown"), "0x19 3000+60x40", 31),
    ("ActionWaiting", AGE % ("high", "quarantined"), "0x19 3000+60x40", 31),
    ("ActionWaiting", "overdue_seconds", "0x9 7200 0x8 3000+60x40", 34),
    ("UnacknowledgedAlarm", "unacknowledged_alarms", RISES, 20),
    ("LookupLags", "lookup_lagging", RISES, 20),
    ("BreakerOpen", "breaker_open", BORN, 30),
    ("ScopeBreakerOpen", "scope_breakers_open", BORN, 30),
    ("DeadLetters", 'dead_letters_total{code="conflict"}', BORN, 20),
]
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'


def expect(expression, minute, samples):
    found = [{"labels": labels, "value": value} for labels, value in samples]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": found}


def samples(values):
    """promtool's notation, written out."""
    found = []
    for first, step, more in re.findall(r"(\w+?)(?:\+(\d+))?(?:x(\d+))?(?: |$)", values):
        if first == "_":
            found += ["_"] * int(more)
        else:
            found += [str(int(first) + n * int(step or 0)) for n in range(int(more or 0) + 1)]
    return found


def scenario(series, *checks):
    given = [{"series": f"onceward_{name}", "values": values} for name, values in series.items()]
    return {"interval": "1m", "input_series": given, "promql_expr_test": list(checks)}


def promtool(folder, scenarios, **options):
    path = folder / "tests.yaml"
    path.write_text(json.dumps({"rule_files": [str(RULES)], "tests": scenarios} | options))
    done = subprocess.run([tool("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.servers
def test_each_alert_fires_alone_and_no_sooner_than_it_should(tmp_path):
    assert {f"Onceward{case[0]}" for case in CASES} == set(ALERTS)
    scenarios = [
        scenario(
            {series: values},
            expect(FIRING, minute - 1, []),
            expect(FIRING, minute, [(f'{{alertname="Onceward{alert}"}}', 1)]),
        )
        for alert, series, values, minute in CASES
    ]
    promtool(tmp_path, scenarios)


@pytest.mark.servers
def test_alerts_end_and_a_restart_raises_none(tmp_path):
    over = scenario(
        {"duplicates_total": RISES, "store_up": "1x19 0x5 1x40"}, expect(FIRING, 40, [])
    )
    restarted = scenario({"duplicates_total": "3x30 0x30"}, expect(FIRING, 32, []))
    new_pod = scenario({"duplicates_total": "_x20 0x40"}, expect(FIRING, 21, []))
    promtool(tmp_path, [over, restarted, new_pod])


@pytest.mark.servers
def test_a_failed_scrape_neither_ends_an_alert_nor_raises_an_old_one(tmp_path):
    scenarios = []
    for alert, series, values, minute in CASES:
        firing, given = [(f'{{alertname="Onceward{alert}"}}', 1)], samples(values)
        given[minute + 2] = "stale"
        checks = [expect(FIRING, minute + later, firing) for later in range(6)]
        scenarios.append(scenario({series: " ".join(given)}, *checks))
    old = {case[1] for case in CASES if "_total" in case[1]}
    quiet = [expect(FIRING, at, []) for at in range(20, 80, 5)]
    for gap in ("stale", "stale _x30"):
        scenarios.append(scenario(dict.fromkeys(old, f"9x19 {gap} 9x60"), *quiet))
    paged = [('{alertname="OncewardDuplicateEffect"}', 1)]
    unseen = scenario({"duplicates_total": "1x19 stale _x30 2x9"}, expect(FIRING, 51, paged))
    promtool(tmp_path, [*scenarios, unseen])


@pytest.mark.servers
def test_a_ratio_counts_what_a_pod_found_before_its_first_scrape(tmp_path):
    found = {"_x1470 1x30": 1, "_x1500 1": 1, "_x1400 1x49 2x50": 2, "0x1470 1x30": 1, "3x1500": 0}
    accepted = {'deliveries_total{answer="accepted"}': "_x1400 1000x100"}
    ratio = "round(onceward:duplicates_per_million_actions:rate1d / 1000)"
    scenarios = [
        scenario(accepted | {"duplicates_total": values}, expect(ratio, 1500, [("{}", count)]))
        for values, count in found.items()
    ]
    promtool(tmp_path, scenarios, evaluation_interval="25h")


@pytest.mark.servers
def test_the_ratios_are_right(tmp_path):
    series = {
        'deliveries_total{answer="accepted"}': "0+4096x60",
        'deliveries_total{answer="duplicate"}': "0+99x60",
        "duplicates_total": "0+1x60",
        "unknowns_total": "0+1024x60",
        'reconciliations_total{outcome="applied"}': "0+3x60",
        'reconciliations_total{outcome="unknown"}': "0+1x60",
    }
    checks = [
        expect("round(onceward:duplicates_per_million_actions:rate1d)", 60, [("{}", 244)]),
        expect("round(100 * onceward:unknowns_per_action:rate1h)", 60, [("{}", 25)]),
        expect("round(100 * onceward:reconciliation_success:rate1h)", 60, [("{}", 75)]),
    ]
    promtool(tmp_path, [scenario(series, *checks)])


def test_three_alerts_page_and_do_so_at_once():
    paging = {name: it for name, it in ALERTS.items() if it["labels"]["severity"] == "page"}
    names = ("TwoActiveReleases", "DuplicateEffect", "TerminalActionRunnable")
    assert set(paging) == {f"Onceward{name}" for name in names}
    assert not any("for" in it for it in paging.values())


def test_each_alert_has_a_runbook():
    runbooks = (ROOT / "docs" / "runbooks.md").read_text()
    assert re.findall(r"^## (\w+)$", runbooks, re.MULTILINE) == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbooks.md#{name.lower()}"
