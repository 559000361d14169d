"""A drone flies laps, and its odometry drifts. Loop closures, some of them false, undo that."""

import numpy as np
from scipy.spatial.transform import Rotation as Turns

from kernelwright.apps.least_squares import Factor, Pose, Variables, evaluate, solve

LAP, LAPS = 30, 6


def between(start, end, measured):
    error = measured.inverse() * (start.inverse() * end)
    return error.rotation.log() / 0.02, error.translation / 0.05  # in standard deviations


def main(device=None):
    draw, steps = np.random.default_rng(0), np.arange(LAP * LAPS)
    angles = 2 * np.pi * steps / LAP
    places = np.stack([10 * np.cos(angles), 10 * np.sin(angles), steps / LAP], 1)
    truth = Variables(np.hstack([Turns.from_euler("z", angles[:, None]).as_quat(), places]), Pose)

    def measured(starts, ends):
        turns = Turns.from_rotvec(draw.normal(0, 0.02, (len(ends), 3))).as_quat()
        noise = Variables(np.hstack([turns, draw.normal(0, 0.05, (len(ends), 3))]), Pose)
        given = truth[starts], truth[ends], noise
        return evaluate(lambda a, b, noise: a.inverse() * b * noise, *given, device=device)

    moves, loops = (steps[:-1], steps[1:]), (steps[:-LAP], steps[LAP:])
    odometry, closures = measured(*moves), measured(*loops)
    closures[::25, 4:] += 8
    guesses = [np.array([0, 0, 0, 1, *places[0]])]
    for move in odometry:
        turn, place = Turns.from_quat(guesses[-1][:4]), guesses[-1][4:]
        turned = (turn * Turns.from_quat(move[:4])).as_quat()
        guesses.append(np.hstack([turned, place + turn.apply(move[4:])]))

    poses = Variables(guesses, Pose, fixed=steps == 0)

    def factor(pairs, measurements, **options):
        known = Variables(measurements, Pose, fixed=True)
        return Factor(between, poses[pairs[0]], poses[pairs[1]], known, **options)

    factors = [factor(moves, odometry), factor(loops, closures, loss="cauchy", f_scale=5.0)]
    solution = solve(factors, max_linear_iterations=200, tolerance=1e-4, device=device)

    paths = np.array(guesses), solution[poses]
    before, after = (np.linalg.norm(each[:, 4:] - places, axis=1).mean() for each in paths)
    print(f"{solution.message}: the mean error fell from {before:.2f} to {after:.2f} metres")
    return before, after


if __name__ == "__main__":
    main()
