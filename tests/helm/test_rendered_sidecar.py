"""What the chart renders is run as it stands, so that chart and program cannot drift apart."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2

from onceward.settings.load import load_settings
from onceward.transport.signing import SigningKey
from tests.helm.values import EVERYTHING, secret
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.sidecars import ROOT, wait_for
from tests.support.sidecars_topics import Topics, order


def content(ref):
    return f"the-value-of-{ref['name']}-{ref['key']}"


def as_the_kubelet_would(objects, spec, container, folder):
    """Write the container's files under `folder`, and return its command and environment.

    Two things differ from a pod: the mount's place, and that it listens on loopback only.
    """
    (volume,) = (it for it in spec["volumes"] if it["name"] == "onceward-files")
    files = {}
    for source in volume["projected"]["sources"]:
        if "configMap" in source:
            files |= objects["ConfigMap", source["configMap"]["name"]]["data"]
        else:
            (item,) = source["secret"]["items"]
            files[item["path"]] = content({"name": source["secret"]["name"], "key": item["key"]})
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)

    def value(text):
        expanded = re.sub(r"\$\$|\$\(\w+\)", lambda it: "$" if it[0] == "$$" else "?", text)
        return expanded.replace("/etc/onceward", str(folder)).replace("[::]", "127.0.0.1")

    program, *arguments = container["command"]
    command = [shutil.which(program, path=Path(sys.executable).parent), *arguments]
    return command, {it["name"]: value(it["value"]) for it in container["env"]}


def test_every_setting_that_the_chart_writes_is_one_that_the_program_takes(helm, tmp_path):
    objects = helm.render(EVERYTHING | {"plugins": {"psp": {"path": "$(HOME) and $5"}}})
    specs = [
        it["spec"]["template"]["spec"]
        for it in objects.values()
        if "template" in it.get("spec", {})
    ]
    assert len(specs) == 3
    for spec in specs:
        container = spec.get("initContainers", spec["containers"])[0]
        settings = load_settings({}, as_the_kubelet_would(objects, spec, container, tmp_path)[1])
        assert settings.plugins == {"psp": {"path": "$(HOME) and $5"}}
        assert settings.redis_password_file.read_text() == content(secret("redis"))
        assert settings.notify["chat"].url.get_secret_value() == content(secret("chat"))
        assert (settings.retention, settings.limits["psp"].rate) == (31536000, 50)


def test_the_rendered_sidecar_passes_its_probes_gives_receipts_and_serves_the_last_turn(
    helm, kafka, start_redis, namespace, provider, tmp_path
):
    port = free_port()
    redis_url = start_redis(RedisServer(requirepass=content(secret("shop-redis", "password")))).url
    objects = helm.render(
        {
            "namespace": namespace,
            "kafka": {"brokers": [kafka]},
            "redis": {"url": redis_url},
            "handlers": ["tests.support.shop"],
            "plugins": {"shop": {"url": provider.url}},
            "keyring": [SigningKey.generate("desk").keyring_entry(["approver"])],
            "settings": {"kafka_partitions": 2},
            "sidecar": {"port": port},
            "agent": {"shutdownSeconds": 600},
        }
    )
    spec = objects["Deployment", "shop-onceward"]["spec"]["template"]["spec"]
    (sidecar,), (agent,) = spec["initContainers"], spec["containers"]
    url, token = agent["env"][0]["value"], content(agent["env"][1]["valueFrom"]["secretKeyRef"])
    command, env = as_the_kubelet_would(objects, spec, sidecar, tmp_path / "sidecar")
    basics = {"PATH": os.environ["PATH"]}

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        process = subprocess.Popen(command, env=basics | env, cwd=ROOT, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        http = stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=90))

        def passes(probe):
            assert process.poll() is None, (tmp_path / "log").read_text()
            with suppress(httpx2.TransportError):
                return http.get(sidecar[probe]["httpGet"]["path"]).status_code == 200
            return False

        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for(lambda probe=probe: passes(probe), probe)
        topics = Topics(kafka, namespace)
        stack.callback(topics.close)
        topics.send([order("lookup", "by-kafka")])
        event = {"type": "shop.lookup", "data": {"order": "by-http", "customer": "c"}}
        assert http.post("/v1/actions", json=event).status_code == 401
        answer = http.post("/v1/actions", json=event, headers={"Authorization": f"Bearer {token}"})
        assert answer.status_code == 202, answer.text
        wait_for(lambda: len(topics.receipts) == 2, (tmp_path / "log").read_text)
        assert {receipt["state"] for receipt in topics.receipts.values()} == {"succeeded"}
        assert len(provider.ledger()) == 2

        job = objects["Job", "shop-onceward-check"]["spec"]["template"]["spec"]
        command, env = as_the_kubelet_would(objects, job, job["containers"][0], tmp_path / "check")
        check = subprocess.run(
            [*command, "--json"], env=basics | env, cwd=ROOT, capture_output=True
        )
        assert json.loads(check.stdout)["ok"], check.stdout

        # The pod is deleted, and it has no peer. In its container the sidecar is process 1.
        *shell, hook = sidecar["lifecycle"]["preStop"]["exec"]["command"]
        assert hook.endswith(" 1")
        subprocess.run([*shell, f"{hook[:-2]} {process.pid}"], check=True)
        wait_for(lambda: "a drain is due" in (tmp_path / "log").read_text(), "the notice")
        event["data"]["order"] = "last-turn"
        bearer = {"Authorization": f"Bearer {token}"}
        answer = http.post("/v1/actions?wait=60", json=event, headers=bearer)
        assert (answer.json()["state"], provider.applied()["last-turn"]) == ("succeeded", 1)
        process.terminate()
        assert process.wait(spec["terminationGracePeriodSeconds"]) == 0
