import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import REAL_DATA, assert_same_bits, in_process, stop_at, write
from PIL import Image
from safetensors.torch import load_file
from setups import TINY_FLOW

import segue
from segue.jobs.flow import datasets, transforms
from segue.jobs.flow.files import flo_bytes, pfm_bytes, read_flow
from segue.jobs.flow.generated import FlyingShapes
from segue.jobs.flow.network import Pyramid, correlate, warp
from segue.jobs.flow.task import EndPointError, Flow, Outliers


def png(values):
    return cv2.imencode(
        ".png", np.array(values, np.uint16)[..., ::-1] if np.ndim(values) == 3 else np.array(values, np.uint16)
    )[1].tobytes()


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.flo", b"PIEH" + struct.pack("<2i4f", 1, 2, 1.5, -2, 1.6e9, 0), [1.5, -2]),
        ("a.pfm", b"PF\n1 2\n-1.0\n" + struct.pack("<6f", np.nan, 0, 0, 1.5, -2, 0), [1.5, -2]),
        ("A.PFM", b"Pf\n1 2\n0.0039\n" + struct.pack(">2f", np.inf, 3), [-3, 0]),
        ("a.png", png([[[32768 + 96, 32768 - 128, 1]], [[40_000, 40_000, 0]]]), [1.5, -2]),
        ("a.png", png([[3 * 256], [0]]), [-3, 0]),
    ],
    ids=["flo", "pfm", "disparity-pfm", "png", "disparity-png"],
)
def test_files_with_one_known_pixel_above_an_unknown_one(name, content, first):
    flow, known = read_flow(Path(write(name, content)))
    assert flow[:, :, 0].T.tolist() == [first, [0, 0]] and known.tolist() == [[True], [False]]
    for length in range(0, len(content) - 12 * name.endswith("png"), 3):
        with pytest.raises(segue.InputError, match=name):
            read_flow(Path(write(name, content[:length])))


def test_mislabelled_files():
    Image.new("RGB", (2, 2)).save("picture.png")
    for path in (
        "picture.png",
        write("a.flo", pfm_bytes(torch.ones(2, 2))),
        write("a.pfm", flo_bytes(torch.ones(2, 2, 2))),
    ):
        with pytest.raises(segue.InputError, match=f"cannot read {path} as flow"):
            read_flow(Path(path))


def mismatch(images, flow, known):
    """Between the first image and the second, warped back. The median, since some pixels are hidden in the second."""
    return (warp(images[None, 3:], flow[None])[0] - images[:3]).abs().mean(0)[known].median().item()


@pytest.mark.parametrize("disparity", [False, True])
@pytest.mark.parametrize(
    ("transform", "options"),
    [(transforms.flip, {"horizontal": h, "vertical": v}) for h, v in ((0, 0), (1, 0), (0, 1))]
    + [(transforms.scale, {"low": 1.5, "high": 1.5}), (transforms.crop, {"size": (70, 120)})],
)
def test_generated_flow_is_true_and_stays_so(transform, options, disparity):
    torch.manual_seed(0)
    samples = [transform(each, **options) for each in FlyingShapes(samples=6, noise=0, disparity=disparity)]
    right, *wrong = (
        np.mean([mismatch(x, factor * flow, known) for x, flow, known in samples]) for factor in (1, 0.7, 1.3)
    )
    assert right < 0.5 * min(wrong) and (not disparity or not any(flow[1].any() for _, flow, _ in samples))


@pytest.mark.skipif(not (REAL_DATA / "middlebury_flow").exists(), reason="needs the sample pairs")
@pytest.mark.parametrize(
    ("reader", "folder", "options"),
    [
        (datasets.middlebury, "middlebury_flow", {}),
        (datasets.middlebury, "middlebury_stereo", {"disparity": True}),
        (datasets.kitti, "kitti_stereo", {"disparity": True}),
        (datasets.sintel, "sintel", {}),
    ],
)
def test_real_pairs_match_under_their_flow(reader, folder, options):
    images, flow, known = reader(REAL_DATA / folder, **options)[0]
    assert mismatch(images, flow, known) < 0.6 * mismatch(images, 0 * flow, known)


def test_correlation_peaks_at_the_offset():
    first = torch.nn.functional.normalize(torch.randn(1, 32, 9, 9))
    assert correlate(first, first.roll((1, -2), (2, 3)), 2, 2)[0, :, 4, 4].argmax() == 3 * 5 + 0


def test_the_loss_and_the_metrics_count_known_pixels():
    truth = torch.tensor([[[[3.0, 100, 0, 9]], [[4, 0, 2, 9]]]])
    flow, known = torch.tensor([[[[0.0, 96, 0, 0]], [[0, 0, 0, 0]]]]), torch.tensor([[[True, True, True, False]]])
    for metric, expected in ((EndPointError(), 11 / 3), (Outliers(), 1 / 3)):
        metric.update(flow, truth, known)
        assert metric.compute() == pytest.approx(expected)
    # At half the size, a flow of one pixel is two.
    task = Flow(
        lambda first, second: [torch.ones(1, 2, 4, 4) * torch.tensor([1, 0])[:, None, None], torch.zeros(1, 2, 8, 8)],
        0.5,
    )
    batch = torch.zeros(1, 6, 1, 4), torch.tensor([[[[6.0] * 4], [[0.0] * 4]]]), known
    assert task.count(batch) == 3 and task.loss(batch, None).item() == pytest.approx((0.5 * 4 + 6) / 1.5)


def test_raft_by_name_and_disparity_at_any_size():
    images = torch.rand(1, 6, 21, 35)
    assert Flow(segue.lookup("model", "raft_small")()).eval().predict(images).shape == (1, 2, 21, 35)
    flow = Flow(Pyramid(8, disparity=True)).predict(images)
    assert flow[:, 0].any() and not flow[:, 1].any()


def test_the_recipe_stacks_resumes_and_predicts(capsys):
    segue.train(TINY_FLOW, out="run")
    stop_at(TINY_FLOW, "stopped", "stacked:1")
    segue.train(TINY_FLOW, out="stopped")
    assert_same_bits("run", "stopped")
    first, stacked = (load_file(f"run/stages/{name}/model.safetensors") for name in ("first", "stacked"))
    assert all(torch.equal(first[key], stacked[key]) for key in first) and len(stacked) == 2 * len(first)
    for name in ("a.png", "b.png"):
        Image.effect_noise((53, 31), 50).save(name)
    (result,) = in_process(capsys, "predict", "run", "a.png", "b.png")
    assert read_flow(Path(result["flow"]))[0].shape == (2, 31, 53) and Image.open(result["picture"]).size == (53, 31)


def pair(first, second, truth):
    for path in map(Path, (first, second)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((24, 16), 50).convert("RGB").save(path)
    contents = {
        "flo": flo_bytes(torch.ones(2, 16, 24)),
        "pfm": b"PF\n24 16\n-1\n" + bytes(16 * 24 * 12),
        "png": png(np.full((16, 24, 3), 32768)),
    }
    write(truth, contents[truth[-3:]])


def test_the_freiburg_curriculum_on_miniatures(monkeypatch):
    write("data/FlyingChairs/FlyingChairs_train_val.txt", "1\r\n2\r\n1\r\n")
    for number in range(1, 4):
        pair(*(f"data/FlyingChairs/data/{number:05}_{name}" for name in ("img1.ppm", "img2.ppm", "flow.flo")))
    for scene in ("TRAIN/A/0000", "TEST/B/0001"):
        frames = [f"data/FlyingThings3D/frames_cleanpass/{scene}/right/{number:04}.png" for number in (9, 10)]
        pair(*frames, f"data/FlyingThings3D/optical_flow/{scene}/into_future/right/OpticalFlowIntoFuture_0009_R.pfm")
    for number in range(21):
        pair(
            *(
                f"data/KITTI/training/{name.format(f'{number:06}')}.png"
                for name in ("image_2/{}_10", "image_2/{}_11", "flow_occ/{}_10")
            )
        )
    monkeypatch.setenv("DATA", "data")
    small = ["length=1", "task.model.width=4", "data.train.workers=0", "data.train.transforms.-1.size=16"]
    result = segue.train("freiburg", small)
    assert list(result["stages"]) == ["chairs", "things", "kitti"] and 0 < result.metrics["val/epe"] < 10
    assert len(datasets.flying_chairs(Path("data/FlyingChairs"))) == 2


@pytest.mark.parametrize(
    "text",
    [
        '"my a.png" b.png f.flo\n',
        "\ufefffirst,second,flow\r\nmy a.png, b.png ,f.flo\r\n\r\n",
        "# a note.\nmy a.png\tb.png\tf.flo",
    ],
)
def test_a_list_of_pairs_as_people_save_it(text):
    pair("in/my a.png", "in/b.png", "in/f.flo")
    (sample,) = datasets.pairs(Path(write("in/pairs.txt", text)))
    assert sample[1].eq(1).all()
