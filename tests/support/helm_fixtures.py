"""Helm, and a real Kubernetes API server with no kubelet."""

import pytest

SERVER_FIXTURES = ("helm", "kubernetes")


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    from tests.support.kubernetes import Helm

    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    from tests.support.kubernetes import ApiServer

    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server
