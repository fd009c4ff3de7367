"""The compose file's own programs, run as processes against real Kafka and Redis."""

import json
import os
import subprocess
from contextlib import ExitStack

from onceward.client import Client
from tests.package.tools import installed, run
from tests.support.ports import free_port
from tests.support.sidecars import ROOT
from tests.support.tools import conda_tool


def test_the_composed_example_pays_a_repeated_refund_once(kafka, redis_url, namespace, tmp_path):
    compose = conda_tool("docker-compose", "docker-compose", "ONCEWARD_TEST_COMPOSE")
    text = run(compose, "--file", "compose.yaml", "config", "--format", "json")
    address = f"127.0.0.1:{free_port()}"
    here = {
        "8080": str(free_port()),
        '"0.0.0.0:8473"': f'"{address}"',
        '"kafka:9092"': f'"{kafka}"',
        '"redis://redis:6379"': f'"{redis_url}"',
        '"shop"': f'"{namespace}"',
        '"/examples': f'"{ROOT}/examples',
    }
    for there, value in here.items():
        assert there in text
        text = text.replace(there, value)
    services = json.loads(text)["services"]

    with ExitStack() as stack:
        for name in ("provider", "onceward"):
            service = services[name]
            program, *arguments = service["entrypoint"] or ["onceward", *service["command"]]
            process = subprocess.Popen(
                [installed(program), *arguments],
                env={"PATH": os.environ["PATH"]} | service["environment"],
                cwd=tmp_path,
                stdout=stack.enter_context((tmp_path / name).open("w")),
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        client = Client(url=f"http://{address}", token="example-agent-token", retry_for=90)
        stack.enter_context(client)
        refund = {"order": "A-1042", "cents": 1999}
        states = [client.submit("shop.refund", refund, wait=60).state for _ in range(2)]

    assert states == ["succeeded", "succeeded"]
    assert (tmp_path / "provider").read_text().count("Paid:") == 1
