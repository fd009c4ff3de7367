import os

import pytest

from tests.api.desk import credentials, open_desk

# Before any framework is imported, and for the examples' processes: nothing may leave the machine.
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(autouse=True)
def no_client_variables(monkeypatch):
    for name in ("ONCEWARD_URL", "ONCEWARD_TOKEN", "ONCEWARD_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="package")
def desk(tmp_path_factory):
    """A sidecar with no credentials."""
    with open_desk(tmp_path_factory.mktemp("desk")) as made:
        yield made


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """A sidecar with a credential for each role."""
    folder = tmp_path_factory.mktemp("guarded")
    with open_desk(folder, credentials=credentials(), http_hosts="onceward.test") as made:
        yield made
