"""Fits a damped oscillation to readings of which every tenth is garbage."""

import numpy as np

from kernelwright.apps.least_squares import Factor, Variables, solve


def oscillation(parameters, time, reading):
    amplitude, decay, frequency, phase = parameters
    return amplitude * np.exp(-decay * time) * np.sin(frequency * time + phase) - reading


def main(device=None):
    draw, truth, start = np.random.default_rng(0), [2.0, 0.3, 4.0, 0.5], [1.0, 0.5, 3.8, 0.0]
    times = np.linspace(0, 8, 20_000)
    readings = oscillation(truth, times, 0) + draw.normal(0, 0.05, len(times))
    readings[::10] = draw.uniform(0, 10, len(times) // 10)

    parameters = Variables([start])  # one variable, which all readings share
    factor = Factor(oscillation, parameters, times, readings, loss="cauchy", f_scale=0.1)
    solution = solve(factor, device=device)

    print(f"{solution.message}: {solution[parameters][0].round(3)}, and the truth is {truth}")
    return [np.abs(np.subtract(each, truth)).max() for each in (start, solution[parameters])]


if __name__ == "__main__":
    main()
