import textwrap

from kernelwright.base.files import write_atomically
from kernelwright.tasks.replay import Replay

SCALE = """
    import torch

    class Scale(torch.nn.Module):
        def __init__(self, width, factor=1.0):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(width))
            self.factor = factor

        def forward(self, x):
            return x * (self.weight * self.factor)
"""
MIXER = """
    import torch
    from task_source import Mixed
    from {scale} import Scale

    class Mixer(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.scale = Scale(width, factor=0.5)

        def forward(self, x, *, cache):
            seen = torch.cat([*cache.entries.values(), x])
            cache.entries[0] = {kept}
            return Mixed(self.scale(x + seen.mean(0)), len(seen))
"""


def mixer(scale="task_source", kept="seen"):
    return MIXER.format(scale=scale, kept=kept)


def write_candidates(folder, sources):
    write_atomically({folder / f"{k}.py": textwrap.dedent(v) for k, v in sources.items()})
    return folder


def replay_of(tasks, name, number=0):
    return Replay(tasks / "problems" / name / f"{number}.pt")
