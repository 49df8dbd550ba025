from pathlib import Path

import parts
import torch
from helpers import assert_same_bits, config, refusal, weights
from safetensors.torch import save_file

import segue


def test_pretrained_weights(capsys):
    source = parts.Net(num_classes=5).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in source.items()}}, "net.pt")
    settings = config(optimizer__lr=0, pretrained={"source": "net.pt", "rename": {"module.": ""}})
    assert "head.weight has the shape (5, 8), not (3, 8)" in refusal(settings)
    segue.train(settings, ["pretrained.may_differ=[head]"], out="run")
    assert "Loaded 2 of 4 tensors from net.pt into model. Not loaded: head." in capsys.readouterr().err
    save_file(weights("run"), "net.safetensors")
    for number, again in enumerate(("run", "run:main:8", "net.safetensors")):
        segue.train(config(optimizer__lr=0, seed=1, pretrained=again), out=f"from-{number}")
        assert_same_bits("run", f"from-{number}", ["model.safetensors"])
    assert torch.equal(weights("run")["backbone.0.0.weight"], source["backbone.0.0.weight"])


def test_a_pickled_object_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save({"weight": Trap()}, "trap.pt")
    assert "never unpickles" in refusal(config(pretrained="trap.pt")) and not Path("sprung").exists()
