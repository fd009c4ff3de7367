"""Follows docs/deployment.md: writes its files, and runs its helm commands on an API server."""

import re
import shlex
import shutil
from contextlib import chdir

from tests.support.kubernetes import CHART
from tests.support.sidecars import ROOT

PAGE = (ROOT / "docs/deployment.md").read_text()


def test_the_pages_helm_commands_work_with_its_values(helm, kubernetes, tmp_path):
    shutil.copytree(CHART, tmp_path / "helm/onceward")
    example = "examples/helm-existing-chart"
    shutil.copytree(ROOT / example, tmp_path / example)
    for name, text in re.findall(r'^```yaml title="(.+?)"\n(.*?)^```$', PAGE, re.M | re.S):
        (tmp_path / name).write_text(text)
    http = kubernetes.http
    http.post("/api/v1/namespaces", json={"metadata": {"name": "shop"}}).raise_for_status()

    deployed = {}
    for verb, *arguments in map(shlex.split, re.findall(r"^helm (.+)$", PAGE, re.M)):
        # With no kubelet the check would never end.
        more = ["--no-hooks"] if verb == "upgrade" else []
        with chdir(tmp_path):
            done = helm(verb, *arguments, *more, "--kubeconfig", kubernetes.kubeconfig)
        assert done.returncode == 0, done.stderr
        items = http.get("/apis/apps/v1/namespaces/shop/deployments").json()["items"]
        deployed[verb] = [it["metadata"]["name"] for it in items]

    assert deployed["install"] == ["shop-onceward"]
    assert deployed["upgrade"] == ["shop-onceward", "shop-onceward-hub"]
    assert deployed["uninstall"] == []
    assert set(re.findall(r"deployment/([\w-]+)", PAGE)) == set(deployed["install"])


def test_the_page_lists_the_templates_that_a_chart_can_use():
    defined = re.findall(r'define "(.+?)"', (CHART / "templates/_sidecar.tpl").read_text())
    assert sorted(re.findall(r"^\| `(onceward\.\w+)`", PAGE, re.M)) == sorted(defined)
