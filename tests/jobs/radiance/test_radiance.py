import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, in_process, stop_at, write
from PIL import Image
from setups import ball, tiny_radiance
from torch.testing import assert_close

import segue
from segue.jobs.radiance import geometry
from segue.jobs.radiance.cameras import read_cameras
from segue.jobs.radiance.datasets import Rays, Views
from segue.jobs.radiance.field import Grid
from segue.jobs.radiance.rendering import composite, distortion


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def poses(count):
    return torch.cat([torch.matrix_exp(geometry.cross_matrix(normal(count, 3))), normal(count, 3, 1)], -1)


def intrinsics(count):
    return torch.tensor([[300.0, 2, 100], [0, 280, 80], [0, 0, 1]]) * (1 + 0.1 * normal(count, 3, 3)).where(
        torch.arange(3)[:, None] < 2, 1
    )


def seen(pose, camera, points):
    inside = (camera @ (pose[..., :3] @ points[..., None] + pose[..., 3:]))[..., 0]
    return inside / inside[..., 2:]


def test_cross_products_and_poses():
    one, other, (a, b) = normal(4, 5, 3), normal(4, 5, 3), (poses(6), poses(6))
    assert_close((geometry.cross_matrix(one) @ other[..., None])[..., 0], one.cross(other, dim=-1))
    assert_close(geometry.compose(geometry.invert(a), geometry.compose(a, b)), b)


def test_matching_points_meet_the_epipolar_constraint():
    (a, b), (ka, kb), points = (poses(20), poses(20)), (intrinsics(20), intrinsics(20)), normal(20, 3)
    matrix = geometry.fundamental(geometry.compose(b, geometry.invert(a)), ka, kb)
    residuals = [seen(b, kb, each)[:, None] @ matrix @ seen(a, ka, points)[..., None] for each in (points, points + 1)]
    assert residuals[0].abs().max() < 1e-8 and residuals[1].abs().median() > 0.1


def test_a_ray_passes_through_its_point_despite_the_lens():
    pose, camera, lens = poses(20), intrinsics(20), torch.tensor([0.06, -0.08, 0.002, 0.001, 0.01]).double()
    plane = 0.2 * normal(20, 2)
    pixels = (camera[:, :2, :2] @ geometry.distort(plane, lens)[..., None])[..., 0] + camera[:, :2, 2]
    origins, directions = geometry.rays(pose, camera, pixels, lens)
    assert_close(seen(pose, torch.eye(3).double(), origins + 3 * directions)[:, :2], plane)


def test_the_contractions_jacobian_is_autograds():
    points = torch.cat([normal(1, 3) * 0, normal(20, 3) * 0.3, normal(20, 3) * 5]).requires_grad_()
    jacobians = torch.vmap(torch.func.jacrev(geometry.contract))(points)
    assert_close(geometry.contraction_jacobian(points), jacobians)
    mean, covariance = geometry.contract_gaussian(points, torch.eye(3).double())
    assert_close(covariance, jacobians @ jacobians.mT)
    (mean.sum() + covariance.sum()).backward()
    assert points.grad.isfinite().all() and geometry.contract(torch.tensor([0.0, 4, 0])).tolist() == [0, 1.75, 0]


def test_compositing_and_the_distortion_loss():
    weights = composite(torch.tensor([[math.log(2), 0, math.log(4)]]))
    assert weights[0].tolist() == pytest.approx([0.5, 0, 0.375])
    assert distortion(weights).item() == pytest.approx(2 * 0.5 * 0.375 * 2 / 3 + (0.25 + 0.375**2) / 9)


def test_a_finer_grid_starts_as_the_coarser_one():
    coarse, fine, points = Grid(5), Grid(9), torch.rand(30, 3) * 2 - 1
    torch.nn.init.normal_(coarse.densities)
    fine.load_state_dict(fine.carry(coarse.state_dict()))
    assert_close(fine.density(points), coarse.density(points))
    assert_close(fine.colour(points, points), coarse.colour(points, points))


def test_both_forms_give_the_same_cameras():
    content, focal = ball(), 12 / math.tan(0.35)
    frames = [frame | {"file_path": f"images\\{index}.png"} for index, frame in enumerate(content["frames"])]
    write(
        "ngp.json",
        "\ufeff"
        + json.dumps({"fl_x": focal, "fl_y": focal, "cx": 12, "cy": 12, "w": 24.0, "h": 24.0, "frames": frames}),
    )
    blender, ngp = (read_cameras(Path(name))[0] for name in ("transforms.json", "ngp.json"))
    assert_close(blender.rays(), ngp.rays())
    origins, directions = blender.rays()
    assert origins[0, 0].tolist() == [0, 0, 4] and directions[0, 0].sign().tolist() == [-1, 1, -1]


def test_rays_are_the_pixels_of_the_views_not_held_out():
    write("lens.json", ball() | {"k1": 0.1})
    rays, views = Rays(Path("lens.json"), hold_out=8), Views(Path("lens.json"))
    assert len(rays) == 7 * 144 and len(Views(Path("lens.json"), hold_out=8)) == 2 and rays[0][2].tolist() == [1, 1, 1]
    assert_close(rays.get_batch(np.arange(144, 288)), tuple(each.flatten(0, 1) for each in views[2]))


def test_missing_images_and_bad_files_are_named():
    content = ball()
    Path("images/3.png").unlink()
    with pytest.raises(segue.InputError, match=r"1 image\(s\) that do not exist: ./images/3"):
        Views(Path("transforms.json"))
    assert len(Views(Path("transforms.json"), skip_missing=True)) == 8
    content["frames"][1]["transform_matrix"][0].pop()
    with pytest.raises(segue.InputError, match=r"bad.json: frames.1.transform_matrix.0"):
        Views(Path(write("bad.json", content)))


@pytest.mark.parametrize("recipe", ["lego", "fox"])
def test_the_recipes_learn_resume_and_render_new_poses(recipe, capsys):
    content, settings = ball(), tiny_radiance(recipe, 60)
    assert segue.train(settings, out="run").metrics["val/psnr"] > 12  # All white would be about 7.
    stop_at(settings, "stopped", "fine:55")
    segue.train(settings, out="stopped")
    assert_same_bits("run", "stopped")
    write("new.json", content | {"frames": [{"transform_matrix": content["frames"][2]["transform_matrix"]}]})
    (result,) = in_process(capsys, "predict", "run", "new.json")
    red, green, _ = Image.open(result["image"]).getpixel((6, 6))
    assert red > 150 > 80 > green and Image.open(result["depth"]).size == (12, 12)
