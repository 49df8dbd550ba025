import contextlib
import json
import os
from pathlib import Path

import jsonschema
import pytest
import torch
from helpers import ROOT, config, lines, problems, refusal, shown, write
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import segue
from segue._utils.durations import Clock
from segue.config.building import Builder
from segue.config.loading import load, to_yaml
from segue.config.schema import json_schema

BASE = """\
task:
  type: classification
  model: {type: convnet, widths: [32, 64]}
data:
  train: {dataset: digits, batch_size: 8}
  val:
    dataset:
      type: digits
      split: test
optimizer: {type: sgd, lr: 1e-3, momentum: 0.9}
length: 3 epochs
hooks:
  stop: {type: early_stopping, metric: val/accuracy}
"""


@pytest.fixture
def base():
    return write("base.yaml", BASE)


def takes(**arguments):
    return arguments


def built(*overrides, **arguments):
    spec = load({"loop": {"type": "test_config.takes", **arguments}}, overrides, complete=False).stages[0].settings.loop
    return Builder(0, lambda seed: None).build(spec)


def test_exponents_are_floats(base):
    assert shown(base)["optimizer"]["lr"] == 0.001
    assert built("loop.value=1e-3") == {"value": 0.001}


def test_all_errors_come_at_once_with_their_place(base):
    write("base.yaml", BASE.replace("split:", "splt:"))
    child = write("child.yaml", "_base_: [base.yaml]\nlenght: 4\nseed: ${nothing}\n")
    assert set(problems(child, "optimizer.lr=fast").splitlines()) >= {
        "base.yaml:9: data.val.dataset: unknown argument 'splt' for digits. Did you mean 'split'?",
        "child.yaml:2: unknown key 'lenght'. Did you mean 'length'?",
        "override optimizer.lr=fast: optimizer.lr: expected a number or a Tensor, not 'fast'",
    }
    assert "child.yaml:3: seed: ${nothing}" in problems(child)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evalute.every=1", "Did you mean 'evaluate'"),
        ("data.val.dataset.sise=3", "Did you mean 'size'"),
        ("evaluate.best=val/acuracy", "evaluate.best: no evaluation gives 'val/acuracy'. Did you mean 'val/accuracy'"),
        ("hooks.stop={type: early_stopping, metric: vall/loss}", "Did you mean 'val/loss'"),
        ("task.loss_weights.cee=2", "Did you mean 'ce'"),
        ("task.model=my_net", "task.model: unknown model 'my_net'. If it is your own, give its import"),
        ("task.model=parts.Nett", "Did you mean 'Net'"),
        ("optimizer.params=[1]", "passed to sgd by Segue"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("data.train.batch_size=0", "greater than 0"),
        ("data.train.batch_size=true", "expected a whole number"),
        ("data.train=null", "missing key 'train'"),
        ("length=3 epocs", "Did you mean 'epochs'"),
        ("length=10 min", "this setting takes steps"),
        ("length=0", "more than zero"),
        ("runtime.precision=bf61", "Did you mean 'bf16'"),
        ("task.losses={type: mse}", "needs a name"),
        ("task.model={typ: mlp, _delete_: true}", "Is 'typ' meant"),
        ("hooks.odd=parts.Ids", "none of a hook's methods"),
        ("imports=[nowhere]", "no module named 'nowhere'"),
        ("stages.typo.length=1", "unknown stage 'typo'"),
        ("length", "key.path=value"),
    ],
)
def test_mistakes_are_refused_and_leave_no_folder(override, message):
    assert message in refusal(config(), override, out="runs/run")
    assert not Path("runs").exists()


def test_a_constructors_exception_shows_the_users_frames():
    message = refusal(config(task__model="parts.Exploding"))
    assert "task.model: building parts.Exploding failed: ValueError: no such layer" in message
    assert "parts.py" in message and "building.py" not in message


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.model={type: resnet18, num_clases: 3}", "Did you mean 'num_classes'"),
        ("data.val.metrics.f1={type: f1_score, task: multiclass, avrage: macro}", "Did you mean 'average'"),
        ("data.val.metrics.mse={type: mean_squared_error, sqared: false}", "Did you mean 'squared'"),
    ],
)
def test_kwargs_are_followed(override, message):
    assert message in problems(config(), override)


def test_a_change_of_type_drops_the_arguments(base):
    loaded = load(write("child.yaml", "_base_: base.yaml\noptimizer: {type: adam}\ntask: {model: mlp}"))
    assert loaded.resolved()["optimizer"] == {"type": "adam", "lr": 0.001}
    assert loaded.resolved()["task"]["model"] == {"type": "mlp"}
    assert "child.yaml:2: optimizer: type changes from sgd to adam, which drops momentum" in loaded.notes
    assert shown(base, "optimizer.type=torch.optim.SGD")["optimizer"]["momentum"] == 0.9


def test_merging(base):
    found = shown(base, "task.model.widths.1=96", "hooks.stop=null", "data.val=null", "data.train.dataset.split=test")
    assert found["task"]["model"]["widths"] == [32, 96]
    assert found["hooks"] == {} and list(found["data"]) == ["train"]
    assert found["data"]["train"]["dataset"] == {"type": "digits", "split": "test"}
    assert shown(base, "task.model.widths=[8]")["task"]["model"]["widths"] == [8]
    assert shown(base, "optimizer={_delete_: true, type: sgd}")["optimizer"] == {"type": "sgd"}
    assert "no item '2'" in problems(base, "task.model.widths.2=1")
    best = shown(base, "evaluate.best=val/loss", "evaluate.best.mode=min")["evaluate"]["best"]
    assert best == {"metric": "val/loss", "mode": "min"}


def test_layers_and_interpolation_per_stage(base):
    stages = "stages:\n  head: {length: 1, seed: 7}\n  full:\n  last: {optimizer: {_delete_: true, type: adam}}"
    child = write("child.yaml", f"_base_: base.yaml\nlog: {{every: '${{length}}'}}\n{stages}")
    found = shown(child, "stages.full.length=20", "length=10")["stages"]
    assert [stage["log"]["every"] for stage in found.values()] == [10, 20, 10]
    assert [stage["seed"] for stage in found.values()] == [7, 0, 0]
    assert found["last"]["optimizer"] == {"type": "adam"}


def test_interpolation(monkeypatch):
    monkeypatch.setenv("RATE", "1e-2")
    values = {"a": "${env:RATE}", "b": "${env:UNSET,${loop.a}}/x", "c": "$${a}", "d": "${here}", "e": "${loop.f.1}"}
    assert built(**values, f=[1, [2]]) == {
        "a": 0.01,
        "b": "1e-2/x",
        "c": "${a}",
        "d": os.getcwd(),
        "e": [2],
        "f": [1, [2]],
    }
    assert built("loop.b.y=3", a={"x": 1, "y": 2}, b="${loop.a}")["b"] == {"x": 1, "y": 3}
    assert "UNSET is not set" in problems({"seed": "${env:UNSET}"})


def test_markers():
    found = built(
        raw={"_raw_": {"type": "not a component", "x": "${y}"}},
        dtype={"_ref_": "torch.bfloat16"},
        factory={"type": "torch.nn.LeakyReLU", "negative_slope": 0.3, "_partial_": True},
        nested=[{"layer": {"type": "torch.nn.Tanh"}}],
        word="mlp",
    )
    assert found["raw"] == {"type": "not a component", "x": "${y}"} and found["dtype"] is torch.bfloat16
    assert found["factory"]().negative_slope == 0.3 and found["word"] == "mlp"
    assert isinstance(found["nested"][0]["layer"], torch.nn.Tanh)


def test_later_layers_merge_into_raw_data():
    raw = "{type: a, size: 1, inner: {x: 1, y: 2}, items: [{type: b, n: 1}, 2], text: '${x}'}"
    write("raw.yaml", f"loop: {{type: test_config.takes, v: {{_raw_: {raw}}}}}")

    def after(layer, *overrides):
        return shown(write("child.yaml", f"_base_: raw.yaml\nloop: {{v: {layer}}}"), *overrides)["loop"]["v"]["_raw_"]

    before = after("{}")
    assert before == YAML(typ="safe").load(raw)
    assert after("{inner: {y: 3}}") == after("{}", "loop.v.inner.y=3") == before | {"inner": {"x": 1, "y": 3}}
    assert after("{_raw_: {type: c}}") == after("{}", "loop.v._raw_.type=c") == before | {"type": "c"}
    assert after("{items: [3]}")["items"] == [3]
    assert after("{}", "loop.v.items.0.type=c", "loop.v.items.-1=4")["items"] == [{"type": "c", "n": 1}, 4]
    assert after("{inner: {_delete_: true, z: 1}}") == before | {"inner": {"z": 1}}
    assert after("{_delete_: true, _raw_: {z: 1}}") == after("{_raw_: {_delete_: true, z: 1}}") == {"z": 1}
    assert after("{new: {_delete_: true, z: 1}}")["new"] == {"z": 1}
    assert after("{}", "loop.v.items={_delete_: true, z: 1}")["items"] == {"z": 1}
    assert "no item '2'" in problems("raw.yaml", "loop.v.items.2=1")


def test_nothing_trains_until_every_question_is_settled():
    source = write("c.json", config(length=1, unsettled={"rate": "Is it per device?", "crop": "Check the size."}))
    message = refusal(source)
    assert "unsettled.rate: Is it per device?" in message and "unsettled.crop: Check the size. Settle" in message
    assert "c.json:" in message and not Path("run").exists()
    assert list(shown(source)["unsettled"]) == ["rate", "crop"]
    assert "rate" not in refusal(source, "unsettled.rate=null")
    assert load(source, ["unsettled=null"]).stages
    assert segue.train(source, ["unsettled.rate=null", "unsettled.crop=null"], out="run").status == "finished"


@pytest.mark.parametrize(
    ("restriction", "message"),
    [
        ("data.train.batch_size <= 8", None),
        ("optimizer.type == 'sgd'", None),
        ("optimizer.dampening == data.train.workers", None),
        ("length > 2 epochs", None),
        ("length > 3 epochs - 1 step", None),
        ("length == 3 epochs + 1 step", "does not hold"),
        ("task.model.widths.0 > task.model.widths.1", "the left is 32, the right 64"),
        ("optimizer.lrr < 1", "Did you mean 'lr'"),
        ("1 < 2 < 3", "not one comparison"),
    ],
)
def test_restrictions(base, restriction, message):
    child = write("child.json", {"_base_": base, "restrictions": [restriction]})
    if message is None:
        assert load(child).stages
    else:
        assert message in refusal(child)


def test_durations():
    clock = Clock(200, steps_per_epoch=30)
    assert [clock.steps(each) for each in (7, "7 steps", "2 Epochs", "0.5 epoch", "15%", "1e2")] == [
        7,
        7,
        60,
        15,
        30,
        100,
    ]


def test_steps_added_to_a_duration():
    written = ("5 epochs - 1 step", "1 Epoch+2 Steps", "50% + 1_000 steps", "1e-1 epochs - 1 step", "0% - 1 step")
    assert [Clock(200, steps_per_epoch=30).steps(each) for each in written] == [149, 32, 1100, 2, 0]
    assert "only to epochs or a percentage" in problems(config(length="5 steps - 1 step"))
    assert "expected a number and a unit" in problems(config(length="5 epochs - 1 epoch"))
    segue.train(config(length="2 epochs - 1 step", evaluate={"every": "1 epoch + 1 step"}), out="run")
    assert [line["step"] for line in lines("run") if "val/accuracy" in line] == [5, 7]
    segue.train(config(length=2, log={"every": "1 epoch - 4 steps"}), out="short")
    assert len(lines("short", "train/loss")) == 2


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_base_: c.yaml", "inheritance cycle: c.yaml -> c.yaml"),
        ("_base_: gone.yaml", "c.yaml:1: _base_: 'gone.yaml' is neither"),
        ("seed: ${length}\nlength: ${seed}", "interpolation cycle: seed -> length -> seed"),
        ("task: {model: '${task}'}", "interpolation cycle"),
        ("seed: 1\nseed: 2", "c.yaml:2: duplicate key 'seed', first at c.yaml:1"),
        pytest.param("# " + "x" * 2**20, "at most 1 MiB", id="size"),
        pytest.param("a: " + "[" * 5000, "levels deep", id="depth"),
        pytest.param(LAUGHS, "aliases are expanded", id="aliases"),
        pytest.param(
            "a0: xx\n" + "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(60)), "characters", id="text"
        ),
        pytest.param("".join(f"a{i}: ${{a{i + 1}}}\n" for i in range(2000)), "chain more than", id="chain"),
        ("a: &a [*a]", "no anchor"),
        ("task:\n\ttype: x", "c.yaml:2: a tab cannot indent"),
        ("a: {b: ${c}}", "in quotes"),
        ("seed: !!python/name:os.system x", "tags"),
        ("- 1", "a config is a mapping"),
        (b"# caf\xe9\nseed: 1", "UTF-8"),
    ],
)
def test_bad_files(text, message):
    assert message in problems(write("c.yaml", text))


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + BASE,
        BASE.replace("\n", "\r\n"),
        BASE.encode("utf-16"),
        BASE.replace(": ", ":\t").replace("epochs\n", "epochs\t# café\n\t\n"),
        BASE.replace("1e-3", "'0.001'").replace("size: 8", 'size: "8"'),
        "---\n" + BASE + "loggers:\n...\n",
        BASE.replace("{type: sgd, ", "{<<: {type: sgd, lr: 5}, "),
        json.dumps(YAML(typ="safe").load(BASE), indent="\t"),
    ],
)
def test_files_as_people_save_them(base, variant):
    assert shown(write("my configs/é.yaml", variant)) == shown(base)


def test_words_and_grouped_digits(base):
    train = shown(base, "data.train.shuffle=no", "data.train.batch_size=1_000")["data"]["train"]
    assert (train["shuffle"], train["batch_size"]) == (False, 1000)


def test_the_resolved_config_means_the_same(base):
    resolved = shown(base, "loop={type: test_config.takes, a: '$${x}', b: '1e3', c: 1e-8, d: {_ref_: torch.half}}")
    assert shown(write("again.yaml", to_yaml(resolved))) == resolved


def test_schema_admits_the_recipes_and_refuses_typos():
    validator = jsonschema.Draft202012Validator(json_schema())
    for text in (BASE, *(path.read_text() for path in (ROOT / "src/segue/recipes").glob("*.yaml"))):
        validator.validate(YAML(typ="safe").load(text))
    for typo in ("widths", "batch_size", "length"):
        assert not validator.is_valid(YAML(typ="safe").load(BASE.replace(typo, typo[:-1])))


PIECES = ["${", "}", "$", "env:", ",", ".", "seed", "length", "stages", "type", "=", "==", "<", "[", "]", "{", ":", " "]
PIECES += [
    "1",
    "1e999",
    "-",
    "%",
    "epochs",
    "'",
    '"',
    "null",
    "\n",
    "&a",
    "*a",
    "_raw_",
    "_ref_",
    "_delete_",
    "\0",
    "²",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from(["", "seed=", "length=", "task."]))
def test_no_override_or_restriction_gives_a_traceback(text, prefix):
    for source, overrides in ((config(), [prefix + text]), (config(restrictions=[text]), [])):
        with contextlib.suppress(segue.ConfigError):
            assert load(source, overrides).stages
