import json
import shutil

import pytest
import yaml

from helm import schema
from tests.helm.values import EVERYTHING, secret
from tests.support.kubernetes import CHART
from tests.support.sidecars import ROOT

AGENT, HUB = ("Deployment", "shop-onceward"), ("Deployment", "shop-onceward-hub")


def pod(objects, name=AGENT):
    return objects[name]["spec"]["template"]["spec"]


def variables(container):
    return {it["name"]: it.get("value") for it in container["env"]}


def test_the_values_schema_is_current():
    assert json.loads(schema.PATH.read_text()) == schema.build(), "run python helm/schema.py"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"durabilty": "fsync"}, "durabilty"),
        ({"settings": {"concurency": 1}}, "concurency"),
        ({"settings": {"embedded": True}}, "embedded"),
        ({"settings": {"lease": 0}}, "/settings/lease"),
        ({"sidecar": {"port": 99999}}, "/sidecar/port"),
        ({"secrets": {"psp": {"name": "psp"}}}, "/secrets/psp"),
        ({"durability": ""}, "durability is required"),
        ({"durability": "none"}, "set acceptDuplicates"),
        ({"durability": "fsync", "redis": {"url": "redis+cluster://a:1"}}, "Sentinel or Cluster"),
        ({"redis": {"url": "redis://:hunter2@redis"}}, "redis.url holds a password"),
        ({"redis": {"url": "redis://:hunter/2@redis"}}, "redis.url holds a password"),
        ({"redis": {"url": "redis://redis?password=hunter2"}}, "redis.url holds a password"),
        ({"migrate": {"fromRedis": "redis://onceward:hunter2@old"}}, "fromRedis"),
        ({"redis": {"password": None}}, "redis.password is required"),
        ({"redis": {"url": "redis+sentinel://a:1/shop"}}, "redis.sentinelPassword is required"),
        ({"kafka": {"sasl": {"mechanism": "PLAIN"}}}, "in the clear"),
        ({"sidecar": {"roles": ["worker"]}}, "hub.enabled is false"),
        ({"agent": {"token": secret("shop-tokens", "on-call")}}, "agent.token would give"),
        (
            {"agent": {"volumes": [{"name": "all", "secret": {"secretName": "shop-tokens"}}]}},
            "agent.volumes all would give the agent the key on-call",
        ),
        (
            {
                "secrets": {"psp": secret("psp")},
                "agent": {"env": [{"name": "K", "valueFrom": {"secretKeyRef": secret("psp")}}]},
            },
            "agent.env K would give",
        ),
        ({"agent": {"volumeMounts": [{"name": "onceward-files"}]}}, "cannot mount onceward-files"),
        ({"plugins": {"psp": {"file": "/etc/onceward/secrets/psp"}}}, "secrets has no psp"),
        (
            {"settings": {"notify": {"x": {"url": {"file": "/etc/onceward/secrets/x"}}}}},
            "secrets has no x",
        ),
        ({"settings": {"notify": {"x": {"url": "https://x.example/t"}}}}, "x.url would be in"),
        (
            {"settings": {"notify": {"x": {"url": "https://x.example", "secret": ["whsec_a"]}}}},
            "x.secret would be in",
        ),
        ({"plugins": {"email": {"timeout": 60.5}}}, "raise longestSendSeconds"),
        ({"sidecar": {"env": [{"name": "ONCEWARD_DURABILITY"}]}}, "cannot set ONCEWARD_DURABILITY"),
        (
            {
                it: {"env": [{"name": "K", "valueFrom": {"secretKeyRef": secret("psp")}}]}
                for it in ("agent", "sidecar")
            },
            "which is Onceward's sidecar.env K",
        ),
        (
            {"credentials": {"x": {"role": "approver", "token": secret("shop-tokens", "on-call")}}},
            "on-call and x share a token",
        ),
        (
            {"monitoring": {"podMonitor": True}, "networkPolicy": {"enabled": True}},
            "list Prometheus there",
        ),
        ({"redis": {"tls": {"key": secret("redis")}}}, "needs redis.tls.cert"),
        ({"keyring": [EVERYTHING["keyring"][0] | {"not_after": "soon"}]}, "/not_after"),
    ],
)
def test_a_wrong_or_unsafe_value_fails_the_render_by_name(helm, values, said):
    done = helm("template", "shop", CHART, "--kube-version", "1.33.0", values=values)
    assert done.returncode != 0
    assert said in done.stderr


@pytest.mark.parametrize(
    "values",
    [
        {"redis": {"password": None}, "acceptOpenRedis": True},
        {"redis": {"password": None, "url": "rediss://redis", "tls": {"cert": secret("redis")}}},
        {
            "kafka": {"sasl": {"mechanism": "OAUTHBEARER", "tokenHook": "auth:token"}},
            "settings": {"kafka_insecure": True},
        },
    ],
)
def test_a_certificate_or_an_explicit_choice_lifts_a_refusal(helm, values):
    assert AGENT in helm.render(values)


def test_the_grace_period_covers_the_longest_send_and_the_agents_exit(helm):
    spec = pod(helm.render({"longestSendSeconds": 100, "agent": {"shutdownSeconds": 50}}))
    assert variables(spec["initContainers"][0])["ONCEWARD_SHUTDOWN_TIMEOUT"] == "142"
    assert spec["terminationGracePeriodSeconds"] == 202


def test_a_signed_receiver_may_have_its_url_as_text(helm):
    secrets = {"one": {"env": "A"}, "two": [{"env": "A"}, {"env": "B"}]}
    notify = {to: {"url": "https://pager.example", "secret": it} for to, it in secrets.items()}
    assert "https://pager.example" in str(helm.render({"settings": {"notify": notify}}))


def test_an_older_cluster_needs_and_gets_a_plain_container(helm):
    old = helm("template", "shop", CHART, "--kube-version", "1.27.0", values={})
    assert "sidecar.native needs Kubernetes 1.29" in old.stderr
    spec = pod(helm.render({"sidecar": {"native": False}}))
    assert [it["name"] for it in spec["containers"]] == ["onceward", "agent"]
    assert "initContainers" not in spec
    assert "restartPolicy" not in spec["containers"][0]
    assert spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "20"]


def test_the_agent_has_only_its_own_token_and_with_a_hub_its_pod_has_no_operators(helm):
    objects = helm.render(EVERYTHING)
    (agent,), (sidecar,) = pod(objects)["containers"], pod(objects)["initContainers"]
    (hub,) = pod(objects, HUB)["containers"]
    given = [it["valueFrom"]["secretKeyRef"] for it in agent["env"] if "valueFrom" in it]

    assert given == [secret("shop-tokens", "agent"), secret("model")]
    assert [mount["name"] for mount in agent["volumeMounts"]] == ["agent-tmp"]
    assert "on-call" not in json.dumps(pod(objects))
    assert list(json.loads(variables(hub)["ONCEWARD_CREDENTIALS"])) == ["on-call"]
    assert [variables(it)["ONCEWARD_ROLES"] for it in (sidecar, hub)] == [
        "worker",
        "consumer,relay",
    ]
    assert variables(sidecar)["ONCEWARD_MAX_BACKLOG"] == "2000000"


def test_a_null_setting_is_left_out_and_variables_reach_only_oncewards_containers(helm):
    proxy = {"name": "HTTPS_PROXY", "value": "http://proxy:3128"}
    values = {"settings": {"kafka_group": None}, "sidecar": {"env": [proxy]}}
    objects = helm.render(values | {"hub": {"enabled": True}})
    others = [pod(objects, it)["containers"][0] for it in (HUB, ("Job", "shop-onceward-check"))]
    for container in (*pod(objects)["initContainers"], *others):
        assert proxy in container["env"]
        assert "ONCEWARD_KAFKA_GROUP" not in variables(container)
    assert proxy not in pod(objects)["containers"][0]["env"]


def test_the_monitors_carry_the_projects_rules_and_dashboard(helm):
    on = dict.fromkeys(("podMonitor", "prometheusRule", "dashboard"), True)
    objects = helm.render({"monitoring": on})
    rules = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())
    dashboard = objects["ConfigMap", "shop-onceward-dashboard"]["data"]["onceward.json"]
    selector = objects["PodMonitor", "shop-onceward"]["spec"]["selector"]["matchLabels"]

    assert objects["PrometheusRule", "shop-onceward"]["spec"] == rules
    assert dashboard == (ROOT / "monitoring/dashboard.json").read_text()
    assert selector.items() <= objects[AGENT]["spec"]["template"]["metadata"]["labels"].items()


def test_a_network_policy_with_no_peers_admits_nobody(helm):
    policy = helm.render({"networkPolicy": {"enabled": True}})["NetworkPolicy", "shop-onceward"]
    assert not policy["spec"]["ingress"]


def test_an_existing_chart_gets_the_sidecar_from_the_named_templates(helm, tmp_path):
    chart = shutil.copytree(ROOT / "examples/helm-existing-chart", tmp_path / "examples/chart")
    shutil.copytree(CHART, tmp_path / "helm/onceward")
    assert helm("dependency", "update", "--skip-refresh", chart).returncode == 0
    objects = helm.render(chart=chart)
    spec = pod(objects, ("Deployment", "shop"))
    (sidecar,), (agent,) = spec["initContainers"], spec["containers"]

    assert sorted(kind for kind, _ in objects) == ["Deployment", "Job"]
    assert (sidecar["restartPolicy"], spec["terminationGracePeriodSeconds"]) == ("Always", 116)
    assert "preStop" in sidecar["lifecycle"]
    assert variables(agent)["ONCEWARD_URL"] == "http://127.0.0.1:8473"


def test_two_renders_are_equal_and_every_token_is_a_file_of_a_secret(helm):
    objects = helm.render(EVERYTHING)
    assert objects == helm.render(EVERYTHING)
    assert "Secret" not in {kind for kind, _ in objects}
    assert "Bearer" not in json.dumps(list(objects.values()))
    for container in (pod(objects)["initContainers"][0], pod(objects, HUB)["containers"][0]):
        credentials = json.loads(variables(container)["ONCEWARD_CREDENTIALS"])
        assert {tuple(it["token"]) for it in credentials.values()} == {("file",)}
        assert variables(container)["ONCEWARD_HTTP"] == "[::]:8473"


def test_credentials_and_intake_topics_can_be_limited_to_scopes(helm):
    desk = {"role": "viewer", "token": secret("desks"), "scopes": ["acme-*", ["007", "eu"]]}
    intake = {"acme.actions": {"scopes": ["acme"], "since": "earliest"}}
    values = {"agent": {"scopes": ["acme"]}, "credentials": {"desk": desk}}
    objects = helm.render(values | {"settings": {"kafka_intake": intake}})
    given = variables(pod(objects)["initContainers"][0])
    credentials = json.loads(given["ONCEWARD_CREDENTIALS"])
    assert credentials["agent"]["scopes"] == ["acme"]
    assert credentials["desk"]["scopes"] == desk["scopes"]
    assert json.loads(given["ONCEWARD_KAFKA_INTAKE"]) == intake


def test_a_move_runs_before_the_check_with_the_new_settings(helm):
    job = "Job", "shop-onceward-migrate"
    assert job not in helm.render({})
    objects = helm.render({"migrate": {"enabled": True, "fromRedis": "redis://old:6379"}})
    (container,) = pod(objects, job)["containers"]
    to = variables(container)["ONCEWARD_DURABILITY"]
    assert container["command"][1:] == ["migrate", "--to", to, "--from-redis", "redis://old:6379"]
    assert objects[job]["metadata"]["annotations"]["helm.sh/hook-weight"] == "-1"
    assert {"name": "onceward-tmp", "emptyDir": {}} in pod(objects, job)["volumes"]


def test_a_move_can_leave_a_redis_that_has_a_user(helm):
    old = "rediss://onceward@old:6379"
    objects = helm.render({"migrate": {"enabled": True, "fromRedis": old}})
    (container,) = pod(objects, ("Job", "shop-onceward-migrate"))["containers"]
    assert container["command"][-2:] == ["--from-redis", old]
