"""Helm, etcd and kube-apiserver on 127.0.0.1."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx2
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.ports import free_port
from tests.support.sidecars import ROOT, wait_for
from tests.support.tools import conda_tool

CHART = ROOT / "helm/onceward"
EXAMPLE_VALUES = ROOT / "helm/example-values.yaml"


class Helm:
    def __init__(self, folder):
        self._program = conda_tool("helm", "kubernetes-helm", "ONCEWARD_TEST_HELM")
        self._folder = folder
        homes = {f"HELM_{it}_HOME": str(folder / it) for it in ("CACHE", "CONFIG", "DATA")}
        # Never the developer's own cluster.
        self._env = os.environ | homes | {"KUBECONFIG": str(folder / "no-cluster")}

    def __call__(self, *arguments, values=None):
        if values is not None:
            (file := self._folder / "values.json").write_text(json.dumps(values))
            arguments += ("-f", EXAMPLE_VALUES, "-f", file)
        command = [self._program, *map(str, arguments)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=180)

    def render(self, values=None, chart=CHART):
        """The objects of a release, by (kind, name)."""
        done = self("template", "shop", chart, "--kube-version", "1.33.0", values=values)
        assert done.returncode == 0, done.stderr
        objects = filter(None, yaml.safe_load_all(done.stdout))
        return {(it["kind"], it["metadata"]["name"]): it for it in objects}


class ApiServer:
    def __init__(self, folder):
        self._folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self._stack = ExitStack()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        folder, token, port = self._folder, secrets.token_hex(16), free_port()
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "accounts.key").write_bytes(key)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._run(
            conda_tool("etcd", "etcd", "ONCEWARD_TEST_ETCD"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self._run(
            conda_tool("kube-apiserver", "kubernetes-server", "ONCEWARD_TEST_KUBE_APISERVER"),
            f"--etcd-servers={clients}",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            f"--token-auth-file={folder}/tokens.csv",
            "--disable-admission-plugins=ServiceAccount",
        )
        url, authority = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        wait_for(lambda: (folder / "apiserver.key").exists(), self._logs)
        self.http = self._stack.enter_context(
            httpx2.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=authority),
                trust_env=False,
                timeout=60,
            )
        )
        wait_for(self._ready, self._logs, timeout_s=180)
        cluster = {"server": url, "certificate-authority": str(authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)

    def _run(self, program, *arguments):
        log = self._stack.enter_context((self._folder / f"{program.name}.log").open("w"))
        process = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _ready(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/readyz").status_code == 200
        return False

    def _logs(self):
        return "\n".join(log.read_text()[-2000:] for log in self._folder.glob("*.log"))
