import pytest

from onceward.errors import SetupError
from onceward.settings.load import load_settings
from onceward.settings.yamlfile import read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "settings.yaml"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_yaml(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(read, encoding, newline):
    text = "# note\n\nname: é\nlist:\n  - 1".replace("\n", newline)
    assert read(text.encode(encoding)) == {"name": "é", "list": [1]}


def test_text_that_looks_like_something_else_stays_text(read):
    words = ["NO", "off", "yes", "12:30", "0123", "0x1F", "1_000", "2026-01-02", ".nan", "="]
    assert read(f"on: [{', '.join(words)}]\n1: '2'") == {"on": words, "1": "2"}
    assert repr(read("a: [true, False, null, -3, 0.5, 1e3]")["a"]) == repr(
        [True, False, None, -3, 0.5, 1000.0]
    )


def test_anchors_merges_and_empty_files_work(read):
    assert read("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")["b"] == {"x": 1, "y": 3}
    assert read("") == read("---\n# nothing yet\n") == {}


@pytest.mark.parametrize("text", [f"handlers: [{'[],' * 5000}]", f"? {'ab' * 5000}\n: 1"], ids=len)
def test_a_large_wrong_file_gets_a_short_error(tmp_path, text):
    (path := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(SetupError, match=r"and 4980 more|is not a setting") as caught:
        load_settings({"config": path}, {})
    assert len(str(caught.value).replace(str(path), "")) < 2000


def test_a_keyring_of_thousands_is_within_the_limits(read):
    keys = "".join(f"- {{name: n{n}, public: {'A' * 43}, roles: [a, b]}}\n" for n in range(2000))
    assert len(read(f"keys:\n{keys}")["keys"]) == 2000


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a: 1\nb: 2\na: hunter2", "line 3: 'a' is also on line 1"),
        ("a:\n\tb: hunter2", "line 2: .*tab"),
        ("\n- hunter2", "line 2: .*mapping"),
        ("a: 1\n---\nb: 2", "line 2: .*second document"),
        ('a: "hunter2\nb: 1', "line 2: .*from line 1"),
        ("a: *hunter2", "line 1: .*alias"),
        ("a: &a [*a]", "line 1: .*alias"),
        ("a: !hunter2 x", "line 1: tags"),
        ("a: 1\nb: \x01", "line 2: .*control"),
        (b"a: 1\r\nb: caf\xe9", "line 2: .*UTF-8"),
        ('a: "\\ud800"', "line 1: .*no character"),
        ('a: "\\UFFFFFFFF"', "no character"),
        (BOMB, r"line \d+: .*20,000 keys and values"),
        (f"a: &a {'x' * 1000}\nb: [{'*a,' * 3000}]", "line 2: aliases expand"),
        ("a: [" + "1," * 500_000 + "]", "line 1: .*20,000 keys and values"),
        ("a: " + "[" * 100_000, "line 1: .*nested"),
        ("#" * (1024 * 1024 + 1), "1 MiB"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_faults_name_the_file_and_line_but_no_value(read, data, cause):
    with pytest.raises(SetupError, match=r"settings\.yaml.*" + cause) as caught:
        read(data)
    assert "hunter2" not in str(caught.value)
