import pytest
from click.testing import CliRunner

from onceward.app.backend import load_catalog
from onceward.cli.main import main
from onceward.errors import SetupError
from onceward.settings.load import flag_of, load_settings
from onceward.settings.model import Settings


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    file = tmp_path / "onceward.yaml"
    file.write_text("lease: 1\r\nconcurrency: 1\r\nmax-attempts: 1\r\nlanes: [7]\r\n", "utf-8-sig")
    environ = {"ONCEWARD_LEASE": "2", "ONCEWARD_CONCURRENCY": "2", "ONCEWARD_CONFIG": str(file)}
    settings = load_settings({"lease": "3"}, environ)
    assert (settings.lease, settings.concurrency, settings.max_attempts) == (3, 2, 1)
    assert settings.lanes == ("7",)


def test_lists_and_mappings_can_be_variables():
    environ = {"ONCEWARD_ROLES": "worker, relay", "ONCEWARD_LIMITS": '{"psp": {"rate": 5}}'}
    settings = load_settings({"handlers": ("a,b", "c")}, environ)
    assert (settings.roles, settings.handlers) == (("worker", "relay"), ("a", "b", "c"))
    assert settings.limits["psp"].rate == 5


@pytest.mark.parametrize(
    ("environ", "said"),
    [
        ({"ONCEWARD_REDDIS": "x"}, "ONCEWARD_REDDIS is not a setting; did you mean redis?"),
        ({"ONCEWARD_LEASE": "soon"}, "ONCEWARD_LEASE: Input should be a valid number"),
        ({"ONCEWARD_NAMESPACE": ""}, "ONCEWARD_NAMESPACE: namespace must be"),
        ({"ONCEWARD_LEASE": "nan"}, "ONCEWARD_LEASE: "),
        ({"ONCEWARD_LIMITS": "{"}, "ONCEWARD_LIMITS must be a JSON object"),
        ({"ONCEWARD_LIMITS": '{"psp": {"rte": 1}}'}, "ONCEWARD_LIMITS.psp.rte: "),
        ({"ONCEWARD_BACKOFF": "900"}, "backoff is more than max_backoff"),
        ({"ONCEWARD_DATA_DIR": "d"}, "add --embedded"),
        ({"ONCEWARD_EMBEDDED": "1", "ONCEWARD_REDIS": "redis://:hunter22@h"}, "neither kafka nor"),
    ],
)
def test_a_wrong_setting_is_named_with_where_it_came_from(environ, said):
    with pytest.raises(SetupError) as raised:
        load_settings({}, environ)
    assert said in str(raised.value)
    assert "hunter22" not in str(raised.value)


def test_an_unknown_key_names_its_file(tmp_path):
    file = tmp_path / "onceward.yaml"
    file.write_text("concurency: 5")
    with pytest.raises(SetupError, match=r"onceward\.yaml: concurency .* mean concurrency"):
        load_settings({"config": file}, {})


def test_a_blank_key_has_its_default_but_a_blank_namespace_is_refused(tmp_path):
    file = tmp_path / "onceward.yaml"
    file.write_text("lease:\n")
    assert load_settings({"config": file}, {}).lease == Settings().lease
    file.write_text("namespace:\n")
    with pytest.raises(SetupError, match=r"onceward\.yaml: namespace: "):
        load_settings({"config": file}, {})


def test_what_kubernetes_sets_for_a_service_of_the_same_name_is_no_setting():
    names = ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR", "HUB_SERVICE_HOST")
    assert load_settings({}, {f"ONCEWARD_{name}": "x" for name in names}) == Settings()


def test_every_setting_is_a_flag_of_run():
    shown = CliRunner().invoke(main, ["run", "--help"]).stdout
    assert [name for name in Settings.model_fields if flag_of(name) not in shown] == []


def test_the_help_groups_every_command_by_its_job():
    shown = CliRunner().invoke(main, ["--help"]).stdout
    assert shown.index("Decide on an action:") < shown.index("  resolve ") < shown.index("Audit:")
    assert [name for name in main.list_commands(None) if f"\n  {name} " not in shown] == []


def test_installed_plugins_can_be_left_out():
    flags = {"handlers": "tests.cli.shop", "plugins": {"webhook": {}}, "entry_points": False}
    with pytest.raises(
        SetupError, match="no plugin or resource is named 'webhook'; there are: none"
    ):
        load_catalog(load_settings(flags, {}))


def test_a_missing_extra_is_named_with_a_command_that_works_in_a_checkout(monkeypatch):
    monkeypatch.setattr("onceward.cli.commands.mcp.find_spec", lambda _name: None)
    told = CliRunner().invoke(main, ["mcp"])
    assert (told.exit_code, "pip install '.[mcp]'" in told.stderr) == (2, True)
