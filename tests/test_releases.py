"""What every later version owes to a released one."""

import runpy
import shutil

import pytest
import torch
from helpers import ROOT, TESTS, in_process, lines, weights
from safetensors.torch import load_file

import segue


def test_the_public_surface_is_as_listed():
    pytest.importorskip("mmengine")
    now = runpy.run_path(str(ROOT / "scripts/write_surface.py"))["surface"]()
    listed = (TESTS / "surface.txt").read_text().splitlines()
    assert not set(listed) - set(now), "a public name has gone or changed; only optional arguments may be added"
    assert now == listed, "list what is new with scripts/write_surface.py"


@pytest.mark.parametrize("fixture", sorted(TESTS.glob("fixtures/format-*/*/")), ids=lambda path: path.name)
def test_a_released_run_folder_resumes(fixture, capsys):
    """`finished.safetensors` is what the version that wrote the folder went on to."""
    shutil.copytree(fixture / "run", "run")
    before = lines("run")
    assert in_process(capsys, "eval", "run:first")[0]["val/accuracy"] in lines("run", "val/accuracy")
    result = segue.train(fixture / "config.yaml", out="run")
    said = capsys.readouterr().err
    assert "Reusing the finished stage first" in said and "Resuming second from the checkpoint at step 3" in said
    assert result["status"] == "finished" and lines("run")[: len(before)] == before
    torch.testing.assert_close(weights("run"), load_file(fixture / "finished.safetensors"), rtol=1e-4, atol=1e-5)
    assert len(segue.load("run")(torch.zeros(1, 8, 8))) == 1
