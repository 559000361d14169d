"""The examples of vision, clustering and the solvers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.manual import stand_ins
from tests.manual.reader import follows

pytestmark = pytest.mark.long


@follows("README.md", "kernelwright render", "bundle-adjust")
def test_the_readmes_apps(reader):
    stand_ins.scene_file("scene.ply")
    stand_ins.bundle_file("problem.txt.bz2")
    reader.run()
    reader.run()
    assert Path("image.png").exists() and Path("adjusted.txt").exists()


@follows("splatting.md", "rasterization(", "kernelwright render")
def test_splatting(reader):
    stand_ins.scene_file("garden.ply")
    stand_ins.scene_file("guitar.compressed.ply")
    given = {"means": torch.rand(5, 3) + torch.tensor([0, 0, 9]), "quats": torch.randn(5, 4)}
    given |= {"scales": torch.rand(5, 3) / 9, "opacities": torch.rand(5)}
    given |= {"colors": torch.rand(5, 16, 3), "viewmats": torch.eye(4)[None]}
    given |= {"Ks": torch.tensor([[[900.0, 0, 960], [0, 900, 540], [0, 0, 1]]])}
    names = reader.run(**{name: each.to(reader.device) for name, each in given.items()})
    assert names.images.shape == (1, 1080, 1920, 3) and names.alphas.any()
    assert names.image.shape == (720, 1280, 3)
    reader.run()
    with Image.open("image.png") as image:
        assert image.size == (1920, 1080)


@follows("mixtures.md", "GaussianMixture(", "IVFIndex(")
def test_mixtures(reader):
    vectors = torch.randn(400, 128).numpy()
    np.save("vectors.npy", vectors)
    assert reader.run({"1024": "8"}).labels.shape == (400,)
    names = reader.run({"1024": "32"}, vectors=vectors, queries=vectors[:3])
    assert [*names.ids[:, 0]] == [0, 1, 2] and names.index.ntotal == 400


@follows("propagation.md", "PropagationMixer(")
def test_propagation(reader):
    pytest.importorskip("timm")
    from tests.apps.test_propagation_models import batches, timm_vit

    shapes = {"x": (1, 8, 5, 6), "gates": (1, 4, 3, 1, 5, 6), "scale": (1, 4, 8, 5, 6)}
    given = {name: torch.randn(shape, device=reader.device) for name, shape in shapes.items()}
    given |= {"tokens": torch.randn(1, 1 + 128 * 128, 1024, device=reader.device)}
    given |= {"vit": timm_vit().to(reader.device), "images": batches(1)[0].to(reader.device)}
    briefly = {"=test_batches": "=test_batches, layer_steps=2, model_steps=2"}
    names = reader.run(briefly, loader=batches(2), test_batches=batches(1), **given)
    assert names.h.shape == shapes["scale"] and names.mixed.shape == names.tokens.shape


@follows("least-squares.md", "def reprojection", "bundle-adjust")
def test_least_squares(reader):
    random = np.random.default_rng(0)
    poses = np.array([[0, 0, 0, 1, camera, 0, 9.0] for camera in range(3)])
    points, views, seen = random.normal(size=(20, 3)), np.arange(60) // 20, np.arange(60) % 20
    moved = points[seen] + poses[views, 4:]
    given = {"pixels": 700 * moved[:, :2] / moved[:, 2:], "views": views, "seen": seen}
    start = points + random.normal(0, 0.01, points.shape)
    solution = reader.run(pose_array=poses, point_array=start, **given).solution
    assert solution.converged and solution.final_cost < 1e-6 < solution.initial_cost
    stand_ins.bundle_file("problem-49-7776-pre.txt.bz2")
    assert json.loads(*reader.run())["converged"]


@follows("best-subset.md", "BestSubsetClassifier(")
def test_best_subsets(reader):
    rows = torch.randn(160, 7).numpy()
    labels = rows[:, :4].sum(1) > 0
    names = reader.run(X=rows[:80], y=labels[:80], X_other=rows[80:], y_other=labels[80:])
    assert [*names.model.support_] == [0, 1, 2, 3] and names.share.shape == (7,)
