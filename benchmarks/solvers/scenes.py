"""Problems of bundle adjustment of any size, like those from photographs of a city."""

import numpy as np
from scipy.spatial import transform

from kernelwright.apps.least_squares.bal import Bundle

PIXEL_NOISE, MEAN_TRACK = 0.5, 5.5  # Dubrovnik's points have that many observations


def projected(bundle: Bundle) -> np.ndarray:
    """In NumPy, apart from the code under test."""
    cameras, points = bundle.cameras[bundle.camera_indices], bundle.points[bundle.point_indices]
    seen = transform.Rotation.from_rotvec(cameras[:, :3]).apply(points) + cameras[:, 3:6]
    flat = -seen[:, :2] / seen[:, 2:]
    square = (flat**2).sum(1, keepdims=True)
    return cameras[:, 6:7] * (1 + cameras[:, 7:8] * square + cameras[:, 8:] * square**2) * flat


def cost_of(bundle: Bundle) -> float:
    return float(((projected(bundle) - bundle.pixels) ** 2).sum() / 2)


def drawn_bundle(cameras: int, points: int, seed: int = 0) -> Bundle:
    """Cameras stand around a block of buildings, and each point is seen by some that are near.

    As in the published files, observations are in the order of their points.
    """
    draw, arc = np.random.default_rng(seed), min(2 * np.pi, 0.2 * cameras)
    bearings = np.linspace(0, arc, cameras, endpoint=False)
    facing = np.stack([draw.normal(0, 0.05, cameras), -bearings, draw.normal(0, 0.05, cameras)], 1)
    turns = transform.Rotation.from_euler("zyx", facing[:, ::-1])
    shifts = draw.normal([0, 0, -25], [1, 1, 2], (cameras, 3))
    lenses = draw.normal([1000, 0, 0], [100, 0.02, 0.002], (cameras, 3))

    reach = min(max(cameras // 6, 4), cameras)
    tracks = np.minimum(1 + draw.geometric(1 / (MEAN_TRACK - 1), points), reach)
    firsts = draw.integers(0, cameras if arc > 6 else cameras - reach + 1, points)
    point_indices, offsets = np.nonzero(draw.random((points, reach)).argsort(1) < tracks[:, None])
    sides = (firsts + reach / 2) * arc / cameras + draw.normal(0, 0.3, points)
    radii = draw.uniform(4, 12, points)
    spots = np.stack([radii * np.sin(sides), draw.uniform(-6, 6, points), radii * np.cos(sides)], 1)

    indices = (firsts[point_indices] + offsets) % cameras, point_indices
    truth = Bundle(np.hstack([turns.as_rotvec(), shifts, lenses]), spots, *indices, np.empty(0))
    errors = np.repeat([0.005, 0.1, 10, 0.005, 0.0005], [3, 3, 1, 1, 1])
    return truth._replace(
        cameras=draw.normal(truth.cameras, errors),
        points=draw.normal(truth.points, 0.1),
        pixels=draw.normal(projected(truth), PIXEL_NOISE),
    )
