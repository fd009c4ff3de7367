import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.prometheus import Prometheus
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import event

MONITORING = Path(__file__).parents[2] / "monitoring"
VARIABLES = {"$job": ".*", "$type": ".*", "$__rate_interval": "5m", "$__range": "1h"}


def payment(type, ref, **fields):
    return event(f"bank.{type}", {"ref": ref, "customer": "carol", **fields})


def dashboard_queries():
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            yield re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], target["expr"])


@pytest.mark.slow
def test_a_real_prometheus_answers_every_query_about_real_sidecars(
    kafka, own_redis, namespace, tmp_path
):
    settings = {"handlers": ["tests.audit.bank", "tests.observe.stalling"], "max_skew": 30}
    settings["kafka_partitions"] = 1  # The lag runs from the first event that is left on each.
    settings["limits"] = {"post": {"breaker_failures": 1, "breaker_cooldown": 600}}
    with Fleet(kafka, own_redis.url, namespace, tmp_path, **settings) as fleet:
        front = fleet.spawn(roles="consumer,relay", max_backlog=1)
        worker = fleet.spawn(roles="worker")
        with Prometheus(tmp_path, [front.port, worker.port], MONITORING / "alerts.yaml") as server:

            def value(query):
                return sum(value for _, value in server.query(query) or ())

            def until(query):
                fleet.until(lambda: value(query), query)

            front.ready(), worker.ready()
            fleet.topics.send([payment("stall", "stall")])
            fleet.receipts(1)
            assert "tests.observe.stalling:stall" in worker.log

            worker.freeze()
            fleet.topics.send([payment("pay", "plain")])
            until("onceward_intake_paused")
            fleet.topics.send([payment("pay", "doubled", fate="doubled"), payment("gated", "held")])
            fleet.topics.send([payment("post", "open", fate="reply_lost"), payment("x", "refused")])
            until("sum(onceward_consumer_lag) == 4")
            worker.thaw()
            fleet.receipts(5)
            until("onceward_breaker_open")
            name = {"type": "bank.pay", "key": "plain", "scope": "carol"}
            fleet.topics.send([event("onceward.cancel", name), payment("post", "postponed")])

            silent = list(dashboard_queries())

            def all_answer():
                silent[:] = [query for query in silent if not server.query(query)]
                return not silent

            fleet.until(all_answer, silent)
            until("count(onceward_store_up == 1) == 2")
            until('sum(onceward_actions{state="succeeded"}) == 4')  # The repair is left out.
            until('onceward_actions{type="bank.resync",state="succeeded"} == bool 0')
            until('count(onceward_actions{type="bank.pay",state="succeeded"}) == 1')
            until('ALERTS{alertname="OncewardDuplicateEffect",alertstate="firing"}')

            rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
            text = " ".join(rule["expr"] for group in rules for rule in group["rules"])
            for metric in set(re.findall(r"onceward_\w+", text)):
                until(f"count({metric})")

            own_redis.kill()
            assert "\nonceward_store_up 0.0\n" in front.get("/metrics")[1]
