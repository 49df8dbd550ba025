"""Whatever Segue's own parsers are given, they return or raise an InputError. Seeded by conftest's profile.

For a longer search, set SEGUE_FUZZ_EXAMPLES.
"""

import contextlib
import copy
import json
import os
import struct
import zlib
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config, shown, write
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import segue
from segue._utils.durations import COUNTED, SECONDS, Clock, parse
from segue.checkpoint.reading import newest_whole, read
from segue.checkpoint.writing import CheckpointWriter
from segue.config.loading import load, to_yaml
from segue.jobs.flow.files import flo_bytes, pfm_bytes, read_flow
from segue.store.checkpoints import MANIFEST, STATE, Checkpoint, describe_file

fuzz = settings(max_examples=int(os.environ.get("SEGUE_FUZZ_EXAMPLES", 80)), suppress_health_check=list(HealthCheck))

NUMBERS = ["0", "1", "-1", "007", "1.5", "1_0", "1e99", "1e999", ".nan", "-.inf", "9" * 40, "9" * 5000, "0x1", "٣", "²"]
ODD = [" ", "\t", "\n", "\r", "\0", "\xa0", "\x85", "\ufeff", "\u2028", "\ud800", "\udce9", "“", "é", "\\", "~", "/"]
YAML = [*"[]{},:'\"#|>?!%-", ": ", "- ", "&a ", "*a", "<<", "---", "!!float ", "!!str ", "%YAML 1.1", "null", "TRue"]
UNITS = ["steps", "step", "epochs", "rounds", "%", "s", "min", "h", "e", ".", "_", "+", "-", " - 1 step"]
KEYS = ["seed", "length", "task", "model", "data", "train", "val", "dataset", "subset", "optimizer", "lr", "type", "a"]
KEYS += ["stages", "hooks", "evaluate", "best", "federation", "clients", "tasks", "pretrained", "import_paths", "loop"]
KEYS += ["_raw_", "_ref_", "_delete_", "_partial_", "_base_", "unsettled", "restrictions", "0", "-1", "betas"]


def text_of(*pieces, size=8):
    return st.lists(st.one_of(*map(st.sampled_from, pieces)), max_size=size).map("".join)


def trees_of(leaves, keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
    )


def places_in(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places_in(tree[key])


@st.composite
def mutated(draw, tree, values):
    tree = copy.deepcopy(tree)
    for _ in range(draw(st.integers(1, 2))):
        places = list(places_in(tree))
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        parent[key] = draw(values)
    return tree


@st.composite
def spliced(draw, content, pieces):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content = content[:start] + draw(pieces) + content[start + draw(st.integers(0, 4)) :]
    return content


def loads_or_is_refused(source, *overrides):
    for complete in (True, False):
        with contextlib.suppress(segue.ConfigError):
            to_yaml(load(source, overrides, complete=complete).resolved()).encode()


def takes(**arguments): ...


RICH = config(
    optimizer={"type": "adam", "lr": 0.1, "betas": [0.9, 0.99]},
    loop={"type": "test_fuzz.takes", "a": {"_raw_": {"a": [1]}}, "data": "${data.val}"},
    evaluate={"best": "val/loss"},
    pretrained="a.pt",
    stages={"a": {"seed": 1}},
)
FEDERATED = config(federation={"clients": {"a": {"tasks": [{"data": {"train": {"batch_size": 2}}}]}, "b": {}}})
KNOWN = ["length", "data.train", "data.val.subset", "optimizer.betas", "loop.a", "loop.data", "stages.a", "task.model"]
KNOWN += ["federation.clients.a", "federation.clients.a.tasks.0", "evaluate.best", "optimizer.lr"]
key_paths = st.lists(st.sampled_from(KNOWN) | st.sampled_from(KEYS + NUMBERS), min_size=1, max_size=3).map(".".join)
references = key_paths.map("${{{}}}".format) | text_of(["${", "}", "$${", "${env:", "${here}", ",", "."], KEYS, ODD)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | references | text_of(NUMBERS, ODD, KEYS, size=2)
values = trees_of(leaves, st.sampled_from([*KEYS, 1, None, 1.5]))


@fuzz
@given(spliced(to_yaml(RICH).encode(), text_of(YAML, ODD, size=3).map(lambda text: text.encode(errors="replace"))))
def test_files(content):
    loads_or_is_refused(write("c.yaml", content))


@fuzz
@given(text_of(YAML, ODD, NUMBERS, KEYS, size=12), st.sampled_from(["utf-8", "utf-16", "utf-32", "cp1252"]))
def test_files_of_noise(text, encoding):
    loads_or_is_refused(write("c.yaml", text.encode(encoding, "replace")))


@fuzz
@given(mutated(RICH, values) | mutated(FEDERATED, values))
@example(config(loop={"type": "test_fuzz.takes", "a": {"_raw_": {"dataset": [1]}}}))
def test_any_value_in_any_place(source):
    loads_or_is_refused(source)


@fuzz
@given(
    st.sampled_from([RICH, FEDERATED]),
    st.lists(
        st.tuples(key_paths, values.map(json.dumps) | references | text_of(YAML, NUMBERS, ODD)).map("=".join),
        min_size=1,
        max_size=3,
    ),
)
@example(FEDERATED, ["data.train=${data.train}"])
def test_overrides(source, overrides):
    loads_or_is_refused(source, *overrides)


@fuzz
@given(st.dictionaries(st.sampled_from("abc"), trees_of(references | st.just("${loop.a}"), st.sampled_from("abc"))))
def test_interpolation(arguments):
    loads_or_is_refused(config(loop={"type": "test_fuzz.takes", **arguments}), "loop.b.c=${loop.c}")


sides = key_paths | text_of(NUMBERS, UNITS, ODD, ["'", '"', "null"], size=3)


@fuzz
@given(sides, st.sampled_from(["==", " < ", ">=", "!=", "=", "<>"]), sides)
def test_restrictions(left, sign, right):
    loads_or_is_refused(RICH | {"restrictions": [left + sign + right]})


@fuzz
@given(text_of(NUMBERS, UNITS, [" "], size=5) | text_of(NUMBERS, UNITS, ODD) | st.floats() | st.integers())
def test_durations(written):
    units = (*COUNTED, "%", *SECONDS)
    try:
        duration = parse(written, units)
    except ValueError as error:
        assert repr(written) in str(error)
    else:
        assert Clock(100, 7).steps(duration) >= 0 and parse(duration.written, units) == duration


# Two halves of a surrogate pair rightly come back as one character.
words = text_of(YAML, NUMBERS[:10], ODD, ["$", "{", ".INf", "1.e3"], size=3).filter(
    lambda text: "\ud800\udce9" not in text
)


@fuzz
@given(trees_of(words | st.floats(allow_nan=False) | st.integers() | st.none(), words))
@example(["TRue", "1.e3", ":0", "“a”", "a\x85b", {"<<": 1, "01": 2}])
def test_what_is_written_is_read_back(data):
    source = {"loop": {"type": "test_fuzz.takes", "a": {"_raw_": data}}}
    assert shown(write("c.yaml", to_yaml(source))) == shown(source)


TAGS = "tensor file sparse array module mapping ordered default counter deque float bytes path dtype set tuple"
NAMES = [STATE, "a.safetensors", "state.safetensors", "frozen/a.json", "../a.json", "a" * 300 + ".json", "", "\0"]
NAMES += ["a/x", "a/y", "<f4", "O", "i4,(", "U0", "V99999999999", "int", "float32", "nn"]
json_values = trees_of(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from([10**400, *NAMES]),
    st.sampled_from([f"${tag}" for tag in TAGS.split()]) | st.sampled_from(NAMES),
)


@pytest.fixture
def checkpoint(tmp_path):
    others = [deque([1], 2), {1: b"x"}, defaultdict(int), float("inf"), torch.half, torch.ones(1).to_sparse(), {1}]
    writer = CheckpointWriter(tmp_path)
    writer.save(1, {"a": {"x": torch.ones(2), "y": np.ones(2), "z": others}}, set, lambda: None)
    writer.close()
    saved = Checkpoint(tmp_path, 1)
    return saved, *(json.loads(saved.path_of(name).read_text()) for name in (MANIFEST, STATE))


def reads_or_is_refused(saved):
    for reader in (lambda: read(saved), lambda: newest_whole(saved.stage_folder)):
        with contextlib.suppress(segue.InputError):
            reader()


@fuzz
@given(data=st.data())
def test_manifests(checkpoint, data):
    saved, manifest, _ = checkpoint
    listing = st.sampled_from(NAMES).map(lambda name: manifest | {"files": manifest["files"] | {name: {}}})
    texts = (mutated(manifest, json_values) | listing).map(lambda content: json.dumps(content).encode())
    write(saved.path_of(MANIFEST), data.draw(texts | spliced(json.dumps(manifest).encode(), st.binary(max_size=3))))
    reads_or_is_refused(saved)


def with_state(saved, manifest, state):
    """The checksum fits, so only the reader stands in the way."""
    write(saved.path_of(STATE), state)
    write(
        saved.path_of(MANIFEST), manifest | {"files": manifest["files"] | {STATE: describe_file(saved.path_of(STATE))}}
    )
    return saved


@fuzz
@given(data=st.data())
def test_states(checkpoint, data):
    saved, manifest, state = checkpoint
    reads_or_is_refused(with_state(saved, manifest, data.draw(mutated(state, json_values))))


@pytest.mark.parametrize(
    "value",
    [{"$float": 10**400}, {"$array": ["a/y", "i4,(", None]}, {"$counter": {"$tensor": ["a/x", False]}}],
    ids=lambda value: next(iter(value)),
)
def test_states_that_upset_a_library(checkpoint, value):
    saved, manifest, state = checkpoint
    with pytest.raises(segue.InputError, match="malformed"):
        read(with_state(saved, manifest, state | {"state": {"a": value}}))


def png(width, height, depth, colour, rows):
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, depth, colour, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (*chunks, b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


FLOWS = {
    "a.flo": flo_bytes(torch.ones(2, 1, 2)),
    "a.pfm": pfm_bytes(torch.ones(1, 2)),
    "a.png": png(1, 1, 16, 2, bytes(7)),
}
noise = st.binary(max_size=4) | st.sampled_from([b"\xff\xff\xff\x7f", b"\xff" * 4, b"9" * 9, b" ", b"\r\n", b"-", b"0"])
sizes = st.sampled_from([0, 1, 2, 100_000, 2**31])
pngs = st.builds(png, sizes, sizes, st.sampled_from([1, 8, 16]), st.integers(0, 6), st.integers(0, 40).map(bytes))


@fuzz
@given(
    st.one_of(
        *(st.tuples(st.just(name), spliced(content, noise)) for name, content in FLOWS.items()),
        st.tuples(st.just("a.png"), pngs),
    )
)
@example(("a.png", png(100_000, 100_000, 16, 2, b"")))
def test_flow_files(file):
    try:
        flow, known = read_flow(Path(write(*file)))
    except segue.InputError as error:
        assert file[0] in str(error)
    else:
        assert flow.shape == (2, *known.shape) and flow.isfinite().all()
