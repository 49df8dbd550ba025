import json
import shutil
from functools import partial
from pathlib import Path

import parts
import pytest
import torch
from helpers import config, eventful, in_process, stop_at, weights, write
from PIL import Image
from setups import COLOURS, photos

import segue
from segue.tools.evaluate import score


def test_predict_repeats_the_evaluation_without_the_data_or_the_place(run, capsys):
    evaluated = parts.SEEN[0].softmax(1)
    shutil.move("train", "my photos")
    shutil.move(run, "moved")
    results = in_process(capsys, "predict", "moved", "my photos")
    assert [each["class"] for each in results] == [name for name in COLOURS for _ in range(4)]
    torch.testing.assert_close(
        torch.tensor([[each["scores"][name] for name in COLOURS] for each in results]), evaluated
    )
    alone = segue.load("moved")(Image.open(results[5]["file"]))[0]
    assert alone["score"] == pytest.approx(results[5]["score"], abs=1e-5)


def test_tta_averages_with_the_mirror_image(run):
    predictor, image = segue.load(run), torch.rand(3, 12, 12)
    one, other, both = predictor(image), predictor(image.flip(2)), predictor(image, tta=True)
    assert one != other and both[0]["scores"]["red"] == pytest.approx(
        (one[0]["scores"]["red"] + other[0]["scores"]["red"]) / 2
    )


def test_a_bad_file_is_named_and_costs_no_other_result(run, capsys):
    write("cut.png", Path("train/red/0.png").read_bytes()[:60])
    with pytest.raises(segue.InputError, match=r"cut.png[\s\S]*gone.jpg"):
        in_process(capsys, "predict", run, "cut.png", "train/red/1.png", "gone.jpg")
    assert json.loads(capsys.readouterr().out)["class"] == "red"


def test_a_run_without_its_checkpoints_or_with_live_objects():
    data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randint(3, (12,)))
    segue.train(config(task__model=parts.Net(), data={"train": {"dataset": data, "batch_size": 4}}), out="run")
    shutil.rmtree("run/stages/main/checkpoints")
    with pytest.raises(segue.InputError, match=r"task.model.*live object"):
        segue.load("run")
    predictor = segue.load("run", "task.model=parts.Net")
    torch.testing.assert_close(predictor.model.state_dict(), weights("run"))
    assert predictor(torch.ones(4))[0]["class"] in range(3)


def test_a_stopped_run_has_a_best_checkpoint():
    stop_at(eventful(), "run", 5)
    assert segue.load("run:best").classes == ["a", "b", "c"]


def test_a_users_predictor():
    segue.train(config(predictor={"type": "test_predict.widths", "extra": 1}), out="run")
    assert segue.load("run")([torch.ones(4)]) == [{"width": 4}]


def widths(run, sources, extra: int = 0):
    return ({"width": len(output) + extra} for _, output in run.outputs(sources))


def test_without_a_split_a_random_crop_becomes_the_middle():
    photos("train")
    steps = [{"type": "RandomResizedCrop", "size": 8}, "RandomHorizontalFlip", "torchvision.transforms.ToTensor"]
    transform = {"type": "Compose", "transforms": [{"type": each} if isinstance(each, str) else each for each in steps]}
    dataset = {"type": "torchvision.datasets.ImageFolder", "root": "train", "transform": transform}
    segue.train(config(task__model="mlp", data={"train": {"dataset": dataset, "batch_size": 4}}), out="run")
    results = segue.load("run")(["train/red/0.png"] * 4)
    assert results == [results[0]] * 4 and results[0]["class"] == "red"
    shutil.rmtree("train/grün")
    with pytest.raises(segue.InputError, match="class 0 is 'red' here"):
        score("run", [f"data.test.dataset={json.dumps(dataset)}"], [], None)


class Listing(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = parts.Net()

    def loss(self, batch, ctx):
        return self.model(batch[0]).square().mean()

    def predict(self, batch):
        return [{"positive": row[row > 0]} for row in batch]


def test_a_list_of_outputs_has_one_item_per_sample():
    segue.train(config(task="test_predict.Listing"), out="run")
    results = segue.load("run")([torch.tensor([1.0, -1, 2, 0]), torch.tensor([0.0, 0, 0, 3])])
    assert [each["outputs"]["positive"] for each in results] == [[1, 2], [3]]


class Shake:
    def __call__(self, inputs):
        return inputs + torch.randn_like(inputs)


def test_a_run_with_live_and_random_parts_predicts_without_them():
    settings = config(length=1, data__train__transforms=["test_predict.Shake"], data__val=None)
    segue.train(settings | {"optimizer": partial(torch.optim.SGD, lr=0.1)}, out="run")
    trained = segue.load("run")
    sample = torch.ones(trained.input["shape"])
    assert trained(sample) == trained(sample)
    assert torch.equal(trained.preprocessing.sample(sample), sample)
