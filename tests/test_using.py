import json
import shutil
import threading
from pathlib import Path

import numpy as np
import parts
import pytest
import torch
from helpers import command, config, eventful, in_process, lines, merged, snapshot, stop_at, weights, write
from PIL import Image
from safetensors.torch import load_file

import segue
from segue.tools.evaluate import score

COLOURS = {"grün": (20, 200, 20), "red": (200, 20, 20), "sky blue": (20, 20, 200)}


def photos(root, names=COLOURS):
    for name in names:
        Path(root, name).mkdir(parents=True)
        for index in range(4):
            noise = np.random.default_rng(index).integers(40, size=(20 + index, 30, 3))
            Image.fromarray((noise + COLOURS[name]).astype(np.uint8)).save(f"{root}/{name}/{index}.png")


@pytest.fixture
def run():
    photos("train")
    normalize = {"type": "normalize", "mean": 0.5, "std": [0.2, 0.3, 0.4]}
    split = {
        "dataset": {"type": "image_folder", "root": "train", "size": 12},
        "transforms": [{"type": "CenterCrop", "size": 8}],
    }
    data = {
        "train": split | {"batch_size": 6, "batch_transforms": ["random_flip", normalize]},
        "val": split | {"batch_transforms": [normalize], "metrics": {"all": "test_using.keep"}},
    }
    model = {"type": "composed", "backbone": {"type": "convnet", "widths": [8]}, "head": "classification"}
    segue.train(config(task__model=model, data=data, length=30, evaluate={"every": 10, "best": "val/loss"}), out="run")
    return "run"


def keep(scores, labels):
    parts.SEEN[:] = [scores]
    return 0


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


def test_eval_gives_the_logged_scores_and_writes_nothing(capsys):
    stages = {"one": {}, "two": {"data": {"test": {"dataset": "parts.Points", "when": "manual"}}}}
    segue.train(eventful(average="ema", checkpoint={"every": 2, "keep": 9}, stages=stages), out="run")
    before, logged = (
        snapshot("run"),
        {(each["stage"], each["step"]): each for each in lines("run") if "val/loss" in each},
    )
    best = json.loads(Path("run/result.json").read_text())["best"]["step"]
    for address, place in {"run": ("two", 8), "run:one:4": ("one", 4), "run:best": ("two", best)}.items():
        (line,) = in_process(capsys, "eval", address, "--split=val")
        assert line == logged[place] | {"weights": "average"}
    (live,) = in_process(capsys, "eval", "run", "--weights=live")
    assert live["val/loss"] != logged["two", 8]["val/loss"] and "test/accuracy" in live and snapshot("run") == before


def test_eval_on_other_data_keeps_the_class_numbers(run, capsys):
    photos("few", ["sky blue"])
    shutil.rmtree("train")
    assert in_process(capsys, "eval", run, "data.val.dataset.root=few")[0]["val/accuracy"] == 1
    shutil.move("few/sky blue", "few/blue")
    with pytest.raises(segue.InputError, match="not trained on the class 'blue'"):
        in_process(capsys, "eval", run, "data.val.dataset.root=few")


def test_eval_follows_a_live_run(capsys):
    path = write("c.json", config(checkpoint={"every": 2, "keep": 9}, evaluate={"every": 2}, stages={"a": {}, "b": {}}))
    training = threading.Thread(target=command, args=("train", path, "--out=run"))
    training.start()
    followed = in_process(capsys, "eval", "run", "--follow")
    training.join()
    assert [each["val/loss"] for each in followed] == lines("run", "val/loss") and len(followed) == 8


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


def test_exports_run_on_any_batch(run, capsys):
    import onnxruntime

    shutil.rmtree("train")
    inputs = torch.rand(5, 3, 8, 8)
    expected = segue.load(run).model(inputs)
    for name in ("m.onnx", "m.pt2"):
        assert in_process(capsys, "export", run, "--out", name)[0]["input"] == [3, 8, 8]
    torch.testing.assert_close(torch.export.load("m.pt2").module()(inputs), expected)
    (got,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(load_file(in_process(capsys, "export", run)[0]["file"]), weights(run))
    with pytest.raises(segue.InputError, match="exists"):
        in_process(capsys, "export", run, "--out", "m.onnx")


class Masked(parts.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))


def test_a_model_with_a_boolean_buffer_exports(capsys):
    segue.train(config(task__model="test_using.Masked"), out="run")
    assert in_process(capsys, "export", "run")[0]["max_difference"] == 0


class TwoFaced(parts.Net):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_compiling()


def test_an_export_that_differs_is_not_kept(capsys):
    segue.train(config(task__model="test_using.TwoFaced"), out="run")
    with pytest.raises(segue.SegueError, match="differ"):
        in_process(capsys, "export", "run", "--out=m.pt2")
    assert not list(Path().glob("m.*"))


def test_masks_move_with_their_images_and_are_predicted_at_full_size(capsys):
    for index in range(8):
        mask = np.zeros((24, 32), np.uint8)
        mask[index : index + 12, :14] = 255
        for folder, suffix in (("images", "BMP"), ("masks", "png")):
            Path(folder).mkdir(exist_ok=True)
            Image.fromarray(mask).save(f"{folder}/{index}.{suffix}")
    split = {"dataset": {"type": "image_masks", "images": "images", "masks": "masks", "classes": 2, "size": 16}}
    moved = {"transforms": ["RandomHorizontalFlip"], "batch_transforms": [{"type": "random_crop", "padding": 2}]}
    model = {"type": "composed", "backbone": "test_models.Patches", "head": {"type": "segmentation", "channels": 4}}
    settings = config(task={"type": "segmentation", "model": model}, data={"train": split | moved, "val": split})
    assert (
        segue.train(merged(settings, {"data__train__batch_size": 4, "length": 60}), out="run").metrics["val/miou"] > 0.9
    )
    (result,) = in_process(capsys, "predict", "run", "images/7.BMP", "--tta", "--out=masks")
    assert result["mask"] == "masks/7-2.png" and (np.asarray(Image.open(result["mask"])) == mask // 255).mean() > 0.95


def test_clips_are_folders_of_frames():
    for name, order in (("brighter", 1), ("darker", -1)):
        for clip in "ab":
            Path(f"clips/{name}/{clip}").mkdir(parents=True)
            for frame, shade in enumerate(range(0, 240, 20)[::order]):
                Image.new("L", (6, 6), shade).save(f"clips/{name}/{clip}/f{frame}.png")
    dataset = {"type": "clip_folder", "root": "clips", "frames": 4}
    assert (segue.lookup("dataset", "clip_folder")("clips", 4)[0][0][0, :, 0, 0] * 255).tolist() == [20, 80, 140, 200]
    segue.train(config(task__model="mlp", data={"train": {"dataset": dataset, "batch_size": 4}}), out="run")
    assert [each["class"] for each in segue.load("run")("clips")] == ["brighter"] * 2 + ["darker"] * 2


def test_a_users_predictor():
    segue.train(config(predictor={"type": "test_using.widths", "extra": 1}), out="run")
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
    segue.train(config(task="test_using.Listing"), out="run")
    results = segue.load("run")([torch.tensor([1.0, -1, 2, 0]), torch.tensor([0.0, 0, 0, 3])])
    assert [each["outputs"]["positive"] for each in results] == [[1, 2], [3]]


@pytest.mark.parametrize(("other", "expected"), [(1, 255), (0, 1)])
def test_white_in_a_mask_means_the_same_in_every_image(other, expected):
    for folder in ("images", "masks"):
        Path(folder).mkdir()
        for name, value in (("a", 255), ("b", other)):
            Image.new("L", (4, 4), value).save(f"{folder}/{name}.png")
    assert segue.lookup("dataset", "image_masks")("images", "masks", 2, size=2)[0][1].tolist() == [[expected] * 2] * 2
