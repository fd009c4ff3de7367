"""The chart against a real kube-apiserver. There is no kubelet, so no container runs."""

from tests.helm.values import EVERYTHING
from tests.support.kubernetes import CHART

APPS, BATCH, CORE = (f"/{it}/namespaces/shop" for it in ("apis/apps/v1", "apis/batch/v1", "api/v1"))


def test_a_release_is_installed_upgraded_and_removed_under_restricted_security(helm, kubernetes):
    http = kubernetes.http
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"metadata": {"name": "shop", "labels": labels}}
    http.post("/api/v1/namespaces", json=namespace).raise_for_status()

    def run(*arguments, **values):
        where = ("--kubeconfig", kubernetes.kubeconfig, "--namespace", "shop")
        return helm(*arguments, *where, values=EVERYTHING | values if values else None)

    def template(path):
        return http.get(path).raise_for_status().json()["spec"]["template"]

    def as_pod(path):
        pod = template(path)
        pod["metadata"]["name"] = "trial"
        return pod

    def admit(pod):
        return http.post(f"{CORE}/pods", params={"dryRun": "All"}, json=pod)

    agent, unchecked = f"{APPS}/deployments/shop-onceward", {"enabled": False}
    done = run("install", "shop", CHART, check={"enabled": True})
    assert done.returncode == 0, done.stderr
    installed = template(agent)
    assert installed["spec"]["initContainers"][0]["restartPolicy"] == "Always"

    # The check never ends here, so the upgrade must not reach the pods.
    changed = {"settings": {"lease": 20}}
    assert run("upgrade", "shop", CHART, "--timeout", "2s", **changed).returncode != 0
    assert template(agent) == installed
    check = f"{BATCH}/jobs/shop-onceward-check"
    (container,) = template(check)["spec"]["containers"]
    assert container["command"] == ["onceward", "check"]
    assert {"name": "ONCEWARD_LEASE", "value": "20"} in container["env"]

    for path in (agent, f"{agent}-hub", check):
        answer = admit(as_pod(path))
        assert answer.status_code == 201, answer.text
    privileged = as_pod(agent)
    del privileged["spec"]["initContainers"][0]["securityContext"]
    assert "violates PodSecurity" in admit(privileged).text

    assert run("upgrade", "shop", CHART, check=unchecked).returncode == 0
    assert template(agent) == installed
    assert run("upgrade", "shop", CHART, check=unchecked, **changed).returncode == 0
    assert template(agent) != installed

    assert run("uninstall", "shop").returncode == 0
    for kind in (f"{APPS}/deployments", f"{CORE}/services", f"{CORE}/secrets"):
        assert http.get(kind).json()["items"] == []
