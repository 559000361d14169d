"""Refines the poses of one camera, its focal length and a cloud of points, in float32."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation as Turns

from kernelwright.apps.least_squares import Factor, Pose, Variables, evaluate, solve

VIEWS, POINTS = 12, 400


def reprojection(pose, focal_length, point, pixel):
    seen = pose * point
    return focal_length * seen[:2] / seen[2] - pixel


def main(device=None):
    draw = np.random.default_rng(0)
    turns = Turns.random(VIEWS, random_state=0).as_quat()
    true_poses = np.hstack([turns, draw.normal([0, 0, 8], 0.5, (VIEWS, 3))])
    true_points = draw.normal(size=(POINTS, 3))
    views, seen = np.nonzero(draw.random((VIEWS, POINTS)) < 0.6)
    given = Variables(true_poses, Pose)[views], 800, true_points[seen], [[0, 0]]
    pixels = draw.normal(evaluate(reprojection, *given, device=device), 0.5)

    is_known = np.arange(VIEWS) < 2  # two poses fix the frame and the scale
    poses = Variables(draw.normal(true_poses, 0.02 * ~is_known[:, None]), Pose, fixed=is_known)
    guesses = draw.normal(true_points, 0.2)
    points, focal_length = Variables(guesses), Variables([700.0])
    factor = Factor(reprojection, poses[views], focal_length, points[seen], pixels)
    solution = solve(factor, dtype=torch.float32, device=device)

    before, after = (np.abs(each - true_points).mean() for each in (guesses, solution[points]))
    print(f"{solution.message}: the points' mean error fell from {before:.3f} to {after:.3f}")
    print(f"The focal length is {solution[focal_length][0]:.1f}, and was 800.")
    return before, after


if __name__ == "__main__":
    main()
