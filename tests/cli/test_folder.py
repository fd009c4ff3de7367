"""An embedded folder keeps to its place, its namespace and its store. The ledger is the judge."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from onceward.app.folder import require_usual_place
from onceward.errors import SetupError, StoreLost
from onceward.settings.load import load_settings
from onceward.store.sqlite import SqliteStore
from tests.support.sidecars import PATIENCE_S, ROOT, environment

FIRST, SECOND = {"order": "A"}, {"order": "B"}


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name in ("project/below", "apart"):
        (tmp_path / name).mkdir()
    shutil.copy(ROOT / "tests/cli/shop.py", folder)
    (folder / "onceward.yaml").write_text("embedded: true")
    (folder / "in.jsonl").write_text(json.dumps({"type": "shop.charge", "data": FIRST}))
    return folder


def use(folder):
    folder.mkdir()
    (folder / "store.sqlite").write_text("stands for a store")


def test_one_command_sends_once_from_whichever_directories_it_is_run(project, shop):
    def run(directory, *more):
        files = "--handlers", project / "shop.py", "--input", project / "in.jsonl"
        command = [sys.executable, "-m", "onceward", "run", "--embedded", *files, *more]
        env = environment({}, {"SHOP_LEDGER": shop.folder / "ledger"})
        return subprocess.run(
            command, cwd=directory, env=env, capture_output=True, text=True, timeout=PATIENCE_S
        )

    apart = project.with_name("apart")
    assert (run(apart).returncode, shop.ledger) == (2, [])
    first, refused = run(project), run(apart)
    assert "starting a new store" in first.stderr and f"{project}/.onceward" in first.stderr
    assert refused.returncode == 2 and f"a store in {project}/.onceward" in refused.stderr
    assert run(apart, "--data-dir", project / ".onceward").stdout == first.stdout
    assert (shop.ledger, list(apart.iterdir())) == (["A"], [])


@pytest.mark.parametrize("name", [".onceward", "data"])
@pytest.mark.parametrize("named", ["config", "handlers", "input"])
@pytest.mark.parametrize(
    ("stores", "directory", "refusal"),
    [
        ([], "project", ""),
        ([], ".", ""),
        ([], "apart", "is kept elsewhere"),
        ([], "project/below", "is kept elsewhere"),
        (["apart"], "apart", ""),  # As an earlier release may have left it.
        (["apart"], "project/below", "is kept elsewhere"),
        (["project"], ".", "there is a store"),
        (["."], "project", "there is a store"),
        (["project", "apart"], "apart", "there is a store"),
        (["project", "."], "project", ""),
    ],
)
def test_a_relative_folder_is_used_only_where_the_named_files_lead(
    project, monkeypatch, name, named, stores, directory, refusal
):
    for store in stores:
        use(project.parent / store / name)
    monkeypatch.chdir(project.parent / directory)
    files = {"config": project / "onceward.yaml", "handlers": f"{project}/shop.py:charge_order"}
    flags = {"embedded": True, "data_dir": name} | ({named: files[named]} if named in files else {})
    given = load_settings(flags, {}), None if named in files else project / "in.jsonl"
    if refusal:
        with pytest.raises(SetupError, match=f"{refusal}.*--data-dir"):
            require_usual_place(*given)
    else:
        require_usual_place(*given)


@pytest.mark.parametrize("module", ["desk", "office.desk:charge"])
def test_a_module_that_is_not_installed_leads_to_its_folder_as_a_file_does(
    project, monkeypatch, module
):
    (project / "office").mkdir()
    for name in ("desk.py", "office/__init__.py", "office/desk.py"):
        (project / name).write_text("raise SystemExit('it is found without being run')")
    monkeypatch.syspath_prepend(project)
    settings = load_settings({"embedded": True, "handlers": module}, {})
    monkeypatch.chdir(project)
    require_usual_place(settings)
    use(project / ".onceward")
    monkeypatch.chdir(project.with_name("apart"))
    with pytest.raises(SetupError, match="there is a store"):
        require_usual_place(settings)
    require_usual_place(load_settings({"embedded": True, "handlers": "pytest"}, {}))


def test_a_command_that_names_no_file_heeds_a_store_above_it_unless_that_is_anybodys(
    project, monkeypatch
):
    use(project / ".onceward")
    monkeypatch.chdir(project / "below")
    settings = load_settings({"embedded": True}, {})
    with pytest.raises(SetupError, match="there is a store"):
        require_usual_place(settings)
    project.chmod(0o1777)
    require_usual_place(settings)


def unpin(data):
    """Make it a folder as the first release wrote them."""
    (data / "store.id").unlink()
    with closing(sqlite3.connect(data / "store.sqlite")) as db, db:
        assert db.execute("DELETE FROM facts WHERE name = 'namespaces'").rowcount == 1


@pytest.mark.parametrize("known_from", ["the pin", "the outbox", "the ids"])
def test_a_folder_keeps_its_namespace(shop, known_from):
    data, forgetful = shop.folder / "data", shop.env
    shop.env = usual = shop.env | {"ONCEWARD_NAMESPACE": "shop"}
    shop.run(FIRST)
    if known_from != "the pin":
        unpin(data)
    if known_from == "the ids":
        (data / "outbox.jsonl").unlink()

    shop.env = forgetful
    refused = shop.run(FIRST)
    advice = "as before" if known_from == "the ids" else "shop"
    assert refused.returncode == 2 and f"Pass --namespace {advice}" in refused.stderr
    assert shop("send", "shop.charge", "--data", json.dumps(FIRST)).exit_code == 2
    assert shop("check").exit_code == 1
    shop.env = usual
    assert (shop.run(FIRST, SECOND).returncode, shop.ledger) == (0, ["A", "B"])


def remove(data, _older):
    (data / "store.sqlite").unlink()


def empty(data, _older):
    (data / "store.sqlite").write_bytes(b"")


def remove_with_the_outbox(data, _older):
    for path in [*data.glob("store.sqlite*"), *data.glob("outbox*")]:
        path.unlink()


def remove_before_the_upgrade(data, older):
    unpin(data)
    remove(data, older)


def roll_back(data, older):
    (data / "store.sqlite").write_bytes(older)


def swap(data, _older):
    (data / "outbox.jsonl.cursor").unlink()
    with closing(sqlite3.connect(data / "store.sqlite")) as db, db:
        db.execute("UPDATE meta SET identity = 'another'")


@pytest.mark.parametrize(
    "lose", [remove, empty, remove_with_the_outbox, remove_before_the_upgrade, roll_back, swap]
)
def test_nothing_is_sent_from_a_lost_store_until_a_person_accepts_the_loss(shop, lose):
    data = shop.folder / "data"
    shop.run(FIRST)
    older = (data / "store.sqlite").read_bytes()
    shop.run(SECOND)
    assert shop("reopen", "--accept-loss").exit_code == 1
    lose(data, older)

    refused = shop.run(SECOND)
    assert refused.returncode == 4 and "reopen --embedded --accept-loss" in refused.stderr
    assert [shop(it).exit_code for it in ("list", "check", "reopen")] == [4, 1, 1]
    assert shop("reopen", "--accept-loss", "--by", "ana").exit_code == 0
    assert json.loads((data / "store.id").read_text().splitlines()[-1])["by"] == "ana"
    assert (list(shop.run({"order": "C"}).receipts), shop.ledger) == (["C"], ["A", "B", "C"])


def test_a_store_that_is_put_back_or_moved_with_its_folder_goes_on(shop):
    data = shop.folder / "data"
    first = shop.run(FIRST)
    (data / "store.sqlite").rename(aside := shop.folder / "aside")
    assert shop.run(FIRST).returncode == 4
    aside.rename(data / "store.sqlite")
    shop.env["ONCEWARD_DATA_DIR"] = str(data.rename(shop.folder / "moved"))
    assert (shop.run(FIRST).stdout, shop.ledger) == (first.stdout, ["A"])


@pytest.mark.parametrize("lose", [remove, empty])
async def test_an_open_store_writes_nothing_once_its_file_is_gone(tmp_path, lose):
    store = SqliteStore(tmp_path / "store.sqlite")
    await store.open()
    lose(tmp_path, b"")
    with pytest.raises(StoreLost, match="while in use"):
        await store.set_fact("name", 0, b"value")
    await store.close()
