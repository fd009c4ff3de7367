"""The files in schemas/ say what the models and a real sidecar do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator, ValidationError

from onceward.api.spec import files
from tests.api.desk import credentials, open_desk, token_of
from tests.api.schemas import SCHEMAS, validate_event
from tests.support.sidecars import ROOT, environment


def test_the_files_are_what_the_models_give():
    generated = files()
    stale = [name for name, text in generated.items() if (SCHEMAS / name).read_text() != text]
    assert stale == [], "run scripts/schemas"
    assert {f"events/{it.name}" for it in (SCHEMAS / "events").iterdir()} < generated.keys()


def test_each_event_has_a_valid_schema_and_a_topic():
    document = json.loads((SCHEMAS / "asyncapi.json").read_text())
    carried = {name for it in document["channels"].values() for name in it["messages"]}
    for path in (SCHEMAS / "events").iterdir():
        Draft202012Validator.check_schema(json.loads(path.read_text()))
        assert path.stem in carried
        payload = document["components"]["messages"][path.stem]["payload"]
        assert SCHEMAS / payload["$ref"] == path


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": "a", "actionversion": -1}, "-1"),
        ({"type": "a", "payload": {}}, "is not of type 'string'"),
        ({"type": "onceward.cancel", "data": {"type": "a"}}, "'key' is a required"),
        ({"type": "onceward.approve", "data": {"type": "a", "key": 1, "digest": "d"}}, "time"),
        ({"type": "onceward.receipt", "data": {}}, "required"),
    ],
)
def test_a_faulty_event_does_not_fit(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        validate_event({"specversion": "1.0", "id": "1", "source": "/tests"} | fields)


@pytest.mark.slow
def test_schemathesis_finds_no_fault_in_a_real_sidecar(tmp_path):
    """Each route is called in a role that it serves."""
    roles = {
        "answer_approval": "manager",
        "resolve_action": "oncall",
        "report_outcome": "writeonly",
        "report_incident": "prober",
    }
    config = f'headers = {{ Authorization = "Bearer {token_of("bot")}" }}\n'
    for operation, name in roles.items():
        config += f'[[operations]]\ninclude-operation-id = "{operation}"\n'
        config += f'headers = {{ Authorization = "Bearer {token_of(name)}" }}\n'
    # Whether a payload or a key is valid depends on its type's handler, which the file cannot know.
    for operation in ("propose_action", "find_action"):
        config += f'[[operations]]\ninclude-operation-id = "{operation}"\n'
        config += 'checks.positive_data_acceptance.expected-statuses = ["2xx", 404, 409, 422]\n'
    (tmp_path / "schemathesis.toml").write_text(config)
    hooks = {"SCHEMATHESIS_HOOKS": ROOT / "tests/api/schemathesis_hooks.py", "NO_PROXY": "*"}
    with open_desk(tmp_path, credentials=credentials()) as desk:
        command = [Path(sys.executable).with_name("schemathesis"), "run", SCHEMAS / "openapi.json"]
        command += ["--url", desk.url, "--seed", "1", "--max-examples", "10", "--checks", "all"]
        command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment({}, hooks), capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
