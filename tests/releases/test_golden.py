"""Each golden config gives what the first release gave. `scripts/compare_release.py --write` recorded that."""

import json
import runpy

import pytest
import torch
from golden_runs import CONFIGS, FOLDER, final_weights, summarise
from safetensors.torch import load_file

import segue

# Another CPU rounds in other places, and half precision has only two or three digits to begin with.
TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 3e-2


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden-data")
    runpy.run_path(str(FOLDER / "golden_parts.py"))["write_data"](folder)
    return folder


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_golden_config_gives_the_releases_results(config, data, tmp_path, monkeypatch):
    monkeypatch.setenv("GOLDEN_DATA", str(data))
    tolerance = HALF_PRECISION_TOLERANCE if config.stem == "precision" else TOLERANCE
    expected = json.loads((FOLDER / "results" / f"{config.stem}.json").read_text())
    expected_weights = load_file(FOLDER / "results" / f"{config.stem}.safetensors")

    run = segue.train(config, out=tmp_path / "run").out

    found = summarise(run, data)
    assert found["config"] == expected["config"]
    assert found["identities"] == expected["identities"]
    for line, expected_line in zip(found["log"], expected["log"], strict=True):
        assert line.pop("stage") == expected_line.pop("stage")
        assert line == pytest.approx(expected_line, rel=tolerance, abs=tolerance)
    torch.testing.assert_close(final_weights(run), expected_weights, rtol=tolerance, atol=tolerance)
