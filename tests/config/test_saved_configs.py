"""Configs as editors save them and shells deliver them. Each gives the clean result or names the cause."""

import json
import time
from pathlib import Path
from typing import Any

import pytest
from helpers import command, config, problems, shown, write
from ruamel.yaml import YAML

import segue
from segue.config.loading import load, to_yaml

CLEAN = """\
task:
  type: classification
  model: {type: convnet, widths: [32, 64]}
data:
  train:
    dataset: {type: image_folder, root: mes données/été}
    batch_size: 1000
    shuffle: false
    transforms:
      - random_flip
  val: {dataset: digits, shuffle: false, subset: 1.0}
optimizer: {type: sgd, lr: 0.001}
length: 3 epochs
"""
JSON = json.dumps(YAML(typ="safe").load(CLEAN), indent=4, ensure_ascii=False)
WINDOWS = "\ufeff" + CLEAN.replace("\n", "\r\n")


def typed(name: str, names: list[str], path: Path, either: int | str, free: Any): ...


def arguments(text, *overrides):
    source = write("c.yaml", f"loop:\n  type: test_saved_configs.typed\n  {text}")
    return load(source, overrides, complete=False).stages[0].settings.loop.arguments


SAME = {
    "Notepad": WINDOWS,
    "PowerShell": WINDOWS.encode("utf-16-le"),
    "big-endian": WINDOWS.encode("utf-16-be"),
    "mark before a comment": "\ufeff# é “x”\xa0\n" + CLEAN,
    "mark before a marker": "\ufeff---\n" + CLEAN,
    "carriage returns alone": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "blanks at the ends": CLEAN.replace("\n", " \t\n"),
    "tab after a dash": CLEAN.replace("- ", "-\t"),
    "tab after a comma": CLEAN.replace(", ", ",\t"),
    "all indented": "  " + CLEAN.replace("\n", "\n  "),
    "directive": "%YAML 1.1\n---\n" + CLEAN,
    "empty documents": "---\n# a header\n---\n" + CLEAN + "---\n",
    "empty sections": CLEAN + "hooks:\nevaluate:\nruntime: ~\nstages:\nimports:\n_base_:\nunsettled:\n",
    "capitals": CLEAN.replace("false", "FALSE"),
    "no": CLEAN.replace("false", "no"),
    "off": CLEAN.replace("false", "'Off'"),
    "quoted numbers": CLEAN.replace("1000", "'1_000'").replace("1.0", '"1.0"').replace("32", "' 32'"),
    "exponents": CLEAN.replace("1000", "1e3").replace("0.001", "1.E-3"),
    "leading zeros": CLEAN.replace("1000", "01000").replace("0.001", "+.001"),
    "core tags": CLEAN.replace("0.001", "!!float 1e-3").replace("1000", "!!int '1000'").replace("1.0", "!!float 1"),
    "trailing commas": CLEAN.replace("}", ",}").replace("]", ", ]"),
    "JSON with a mark": "\ufeff" + JSON,
    "JSON from PowerShell": JSON.replace(": ", ":  ").replace("\n", "\r\n").encode("utf-16"),
    "JSON on one line": json.dumps(json.loads(JSON), separators=(",", ":")).replace("/", "\\/"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_config(name):
    assert repr(shown(write("c.yaml", SAME[name]))) == repr(shown(write("clean.yaml", CLEAN)))


@pytest.mark.parametrize("length", ["3 Epochs", "3\tepochs", "3\xa0epochs", "3epochs", "' 3  EPOCH '", "3.0 epochs"])
def test_the_same_length(length):
    source = write("c.yaml", CLEAN.replace("3 epochs", length))
    assert str(load(source).stages[0].settings.length) == "3 epochs"


def test_a_subset_of_one_point_zero_is_everything():
    for written, subset in (("1.0", 1.0), ("'1.0'", 1.0), ("1", 1), ("'1'", 1), ("1e3", 1000)):
        assert repr(shown(config(), f"data.val.subset={written}")["data"]["val"]["subset"]) == repr(subset)


@pytest.mark.parametrize(
    ("content", "place", "cause"),
    [
        (CLEAN.encode("cp1252"), 6, "the byte 0xE9 is not UTF-8; save the file"),
        ("seed: 1\n# 学習率\n".encode("shift-jis"), 2, "is not UTF-8"),
        (WINDOWS.encode("utf-16-le")[:-3], 13, "is not UTF-16"),
        (b"s\0e\0e\0d\0", 1, "U+0000 is not allowed; save the file"),
        (CLEAN + "\x1a", 14, "control character U+001A"),
        (CLEAN + "\ufeffseed: 1", 14, "U+FEFF"),
        (CLEAN.replace("    batch", "\xa0\xa0\xa0\xa0batch"), 7, "no-break space"),
        (CLEAN.replace("size: ", "size:\xa0"), 7, "no-break space"),
        (CLEAN.replace("- ", "-\xa0"), 10, "no-break space"),
        (CLEAN.replace("été", "été\xa0"), 6, "no-break space"),
        (CLEAN.replace("1000", "1000\xa0# many"), 7, "no-break space"),
        (CLEAN.replace("length", "length\u200b"), 13, "zero width space"),
        (CLEAN.replace("mes données/été", "“data”"), 6, "use straight quotes"),
        (CLEAN.replace("0.001", "1e\u22123"), 12, "minus sign"),
        (CLEAN.replace("- ", "\u2013 "), 9, "en dash"),
        (CLEAN.replace("    shuffle", "  \tshuffle"), 8, "a tab cannot indent"),
        (CLEAN.replace("    shuffle", "     shuffle"), 8, "Check the indentation"),
        (CLEAN.replace("1000", "1,000"), 7, "expected a whole number, not '1,000'"),
        (CLEAN.replace("size: ", "size:"), 7, "could not find expected ':'"),
        (CLEAN + "hooks: {stop:early_stopping}", 14, "a space after the colon"),
        ("task: {type: classification, loss_weights: {ce: 0,5}}", 1, "a decimal point"),
        (CLEAN + "freeze: [*.bias]", 14, "in quotes"),
        (CLEAN + "schedule: {type: cosine, warmup: %10}", 14, "in quotes"),
        (CLEAN + "---\nseed: 1", 15, "one YAML document"),
        (CLEAN + "length: 4", 14, "duplicate key 'length', first at c.yaml:13"),
        ('{"seed": 1,\n"seed": 2}', 2, "duplicate key"),
        ("seed: ${HOME}", 1, "write ${env:HOME}"),
        ("import_paths: ['${here}/src']", 1, "not resolved here"),
        ("_base_: ${here}/base.yaml", 1, "not resolved here"),
        ('import_paths: ["a\\0"]', 1, "expected a name"),
        ('start_from: "C:\\users"', 1, "single quotes"),
        (CLEAN.replace("mes données/été", "~"), 6, "the home folder is ~/"),
        ("start_from: true", 1, "goes in quotes"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_the_cause_and_the_place_are_named(content, place, cause):
    message = problems(write("c.yaml", content))
    assert cause in message and (f"c.yaml:{place}:" in message or f"from line {place})" in message)


def test_odd_characters_stay_where_they_are_text():
    names = ["l\u2019été", "10.15\u202fAM.png", "“quoted”", "\xa0"]
    found = arguments(f"names: [{names[0]}, {names[1]}, '{names[2]}', '{names[3]}']")
    assert found["names"] == names
    assert shown(write("again.yaml", to_yaml(shown("c.yaml")))) == shown("c.yaml")


@pytest.mark.parametrize("written", ["007", "2024_01_15", "2024-01-15", "12:30", "1.10", "1e5", "0x1F", "no", "+1"])
def test_names_that_look_like_something_else(written, monkeypatch):
    monkeypatch.setenv("NAME", written)
    wanted = {"name": written, "names": [written], "path": Path(written)}
    for value in (written, '"${env:NAME}"', '"${loop.free}"'):
        found = arguments(f"free: {written}\n  name: {value}\n  names: [{value}]\n  path: {value}")
        assert found.items() >= wanted.items()
    assert arguments("", f"loop.path={written}") == {"path": Path(written)}
    assert arguments(f"free: {written}\n  name: runs/${{loop.free}}")["name"] == f"runs/{written}"


def test_numbers_stay_numbers_where_they_may():
    assert arguments("either: 010\n  free: [010, 1_000, no, 2024-01-15, {1_000: 1}]") == {
        "either": 10,
        "free": [10, 1000, "no", "2024-01-15", {1000: 1}],
    }


def test_keys_that_are_numbers():
    source = write("c.yaml", CLEAN + "stages:\n  01:\n  2:\n  2024_01_15:")
    stages = shown(source, "stages.01.seed=1", "stages.2.seed=2")["stages"]
    assert {name: stage["seed"] for name, stage in stages.items()} == {"01": 1, "2": 2, "2024_01_15": 0}
    assert arguments("free: {09: a, 10: b}") == {"free": {"09": "a", "10": "b"}}
    found = arguments("free: {0: 5, 1: 6}\n  either: ${loop.free.1}", "loop.free.1=7")
    assert found == {"free": {0: 5, 1: 7}, "either": 7}
    assert arguments("free: {_raw_: {1: 6}}", "loop.free.1=7")["free"].value == {1: 7}


def test_anchors_and_merge_keys():
    text = "free: {a: &a {x: 1, y: 1}, b: &b {y: 2, z: 2}, c: {x: 3, <<: [*a, *b]}, d: *a, e: {'<<': 1}}"
    free = arguments(text, "loop.free.d.x=4")["free"]
    assert list(free["c"].items()) == [("x", 3), ("y", 1), ("z", 2)]
    assert (free["a"]["x"], free["d"]["x"], free["e"]) == (1, 4, {"<<": 1})


@pytest.mark.parametrize(
    ("override", "wanted"),
    [
        ("loop.name=a b=c#d", "a b=c#d"),
        ("loop.name = x\r", "x"),
        ('loop.name="a b"', "a b"),
        ("loop.name=''", ""),
        ("loop.name=C:\\new\\data", "C:\\new\\data"),
        ("loop.name=*.bias", "*.bias"),
        ("loop.name=it's", "it's"),
        ("loop.names=[a,b]", ["a", "b"]),
        ("loop.names[0]=b", ["b"]),
    ],
)
def test_overrides_as_shells_deliver_them(override, wanted):
    assert arguments("names: [a]", override)["names" if isinstance(wanted, list) else "name"] == wanted


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["length=3", "epochs"], "put it in quotes if it has spaces"),
        (["freeze=[a,", "b]"], "put the whole override in quotes"),
        (["optimizer={type:", "sgd}"], "put the whole override in quotes"),
        (["hooks={stop:early_stopping}"], "a space after the colon"),
        (["seed="], "use null to remove"),
        (["start_from=“a”"], "use straight quotes"),
        (["“seed=1”"], "use straight quotes"),
        (["'seed=1'"], "Did you mean 'seed'"),
        (["+seed=1"], "Did you mean 'seed'"),
        (["length=2 epochs \u2013 1 step"], "en dash"),
    ],
)
def test_overrides_that_a_shell_or_a_paste_broke(overrides, cause):
    message = problems(config(), *overrides)
    assert cause in message and message.startswith("override ")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder := tmp_path / "Zoë M"))
    return folder


def test_the_home_folder_in_a_config(home):
    write(home / "my base.yaml", "import_paths: ~/code\nstart_from: ~/run:best\npretrained: ~/a.pt")
    write(home / "child.yaml", "_base_: ~/my base.yaml")
    loaded = load("~/child.yaml", complete=False)
    settings = loaded.stages[0].settings
    assert (settings.start_from, settings.pretrained.source) == (f"{home}/run:best", home / "a.pt")
    assert home / "code" in loaded.folders
    assert arguments("path: '~'\n  name: '~'\n  names: [~/a, ~a]\n  free: ${env:UNSET,~/b}", "loop.either=~/c") == {
        "path": home,
        "name": "~",
        "names": [f"{home}/a", "~a"],
        "free": f"{home}/b",
        "either": f"{home}/c",
    }
    assert shown({"pretrained": Path("~/a.pt"), "import_paths": "~nobody-at-all"})["pretrained"] == {
        "source": f"{home}/a.pt"
    }


def test_a_run_from_a_saved_file_into_the_home_folder(home):
    write(home / "é 1.yaml", to_yaml(config(length=1)).replace("\n", "\r\n").encode("utf-16"))
    assert segue.train("~/é 1.yaml", out="~/my runs/é").out == home / "my runs/é"
    assert shown("~/my runs/é/config.yaml")["length"] == 1 and not Path("~").exists()


def test_the_command_refuses_without_a_traceback():
    process = command("show", write("c.yaml", CLEAN.encode("cp1252")), status=2)
    assert process.stderr == "c.yaml:6: the byte 0xE9 is not UTF-8; save the file as plain text in UTF-8\n"


LONG = "x" * 50_000
BOMBS = {
    "aliases of long text": (f"a: &a {LONG}\nb: &b [{'*a,' * 100}]\nc: [{'*b,' * 900}]", "aliases are expanded"),
    "references to long text": (f"a: {LONG}\nb:\n" + "- ${a}\n" * 2000, "interpolation makes more"),
    "merge keys": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}\n" for i in range(30)),
        "aliases are expanded",
    ),
    "nested aliases": ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "levels deep"),
    "indentation": ("".join(" " * i + "a:\n" for i in range(1000)), "levels deep"),
    "dashes": ("- " * 100_000, "levels deep"),
    "braces": ("seed: " + "${" * 5000 + "}" * 5000, "levels deep"),
    "missing references": ("".join(f"key{i}: ${{kez{i}}}\n" for i in range(1500)), "has no 'kez1499'"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused_quickly(name):
    text, cause = BOMBS[name]
    start = time.process_time()
    assert cause in problems(write("c.yaml", text))
    assert time.process_time() - start < 10
