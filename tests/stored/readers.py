"""Every kind of file that is read: a small one, and how to read it and use the result.

Each function is given a folder. It returns the file, and a function that gives plain values.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.solvers.scenes import drawn_bundle
from kernelwright import ops
from kernelwright.agents import prompts
from kernelwright.agents.lineages.record import Lineage
from kernelwright.agents.outside.submissions import as_module, read_kernel
from kernelwright.apps.least_squares.bal import Bundle
from kernelwright.apps.mixture import IVFIndex
from kernelwright.apps.splatting import Scene
from kernelwright.base.errors import BadInput, IllegalSchedule
from kernelwright.cli.generate import _prompts_in
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.decode.schedule.tasks import read_schedule
from kernelwright.decode.schedule.validator import flaws
from kernelwright.judge.formats.candidate import candidate_text
from kernelwright.judge.formats.definition import Definition, read_workloads
from kernelwright.judge.formats.solution import Solution
from kernelwright.judge.formats.task import Task
from kernelwright.judge.source import read_source
from kernelwright.optimizer import archives
from kernelwright.optimizer.named import library_of_checkpoint
from kernelwright.optimizer.render import render
from kernelwright.optimizer.saved import Saved
from kernelwright.tasks.folder import read_manifest
from kernelwright.tasks.replay import Harness, Replay, check_weights
from kernelwright.tasks.text import manifest_text
from kernelwright.training import evaluation, records
from kernelwright.training.config import DaVinci
from kernelwright.training.data.steps import step_chats
from kernelwright.training.reading import read_config
from kernelwright.training.reinforce.library import Skills
from tests.apps.test_scenes import SPLAT, columns_of, compressed, drawn, ply
from tests.judge.formats import files
from tests.stored.subjects import SAMPLES, copy_of, values
from tests.support import TF32, region_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def written(path, content):
    if isinstance(content, dict):
        content = json.dumps(content, indent=1) + "\n"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def generator_schedule(folder):
    def run(x, weight):
        return torch.conv2d(x, weight, padding=1).relu()

    region, _ = region_of(run, [values(2, 16, 12, 16), values(16, 16, 3, 3)], TF32)
    path = written(folder / "a", "tile(32,16,16) warps(4) pipeline(3) merge(1,2) resident(2) -swap")

    def read():
        try:
            return generate(region, Schedule.parse(path.read_text("latin-1"))).launcher
        except IllegalSchedule as error:
            raise BadInput(error) from None

    return path, read


def decode_schedule(folder):
    path = copy_of("schedule-1.json", folder)
    return path, lambda: (flaws(schedule := read_schedule(path)), vars(schedule))


def _replayed(tasks):
    manifest = read_manifest(tasks)
    check_weights(tasks)
    replay = Replay(tasks / "problems/L1/linear/0.pt", manifest)
    return manifest_text(manifest), Harness(replay)(*replay.inputs()).tolist()


def task_manifest(folder):
    tasks = copy_of("tasks-1", folder)
    return tasks / "tasks.json", lambda: _replayed(tasks)


def task_values(folder):
    tasks = copy_of("tasks-1", folder)
    return tasks / "problems/L1/linear/0.pt", lambda: _replayed(tasks)


def task_weights(folder):
    tasks = copy_of("tasks-1", folder)
    return tasks / "weights.pt", lambda: _replayed(tasks)


def bal(folder, name="a.txt"):
    drawn_bundle(3, 6).write(path := folder / name)

    def read():
        bundle = Bundle.read(path)
        seen = bundle.camera_records()[bundle.camera_indices], bundle.points[bundle.point_indices]
        return [each.tobytes() for each in (*seen, bundle.pixels)]

    return path, read


def packed_bal(folder):
    return bal(folder, "a.txt.bz2")


def _scene(path):
    def read():
        scene = Scene.load(path, device="cpu")
        assert all(each.isfinite().all() for each in vars(scene).values())
        assert {len(each) for each in vars(scene).values()} == {len(scene.means)}
        return [each.tolist() for each in vars(scene).values()]

    return path, read


def text_ply(folder):
    return _scene(written(folder / "a.ply", ply("ascii", vertex=columns_of(drawn()))))


def binary_ply(folder):
    return _scene(written(folder / "a.ply", ply("binary_big_endian", vertex=columns_of(drawn()))))


def compressed_ply(folder):
    return _scene(written(folder / "a.ply", ply(**compressed())))


def splat(folder):
    return _scene(written(folder / "a.splat", SPLAT * 3))


def _computed(model, path):
    ops.load(model, path)
    with torch.no_grad():
        return model(values(1, 128).half()).tolist()


def packed_weights(folder, format="w4a8"):
    """A norm is tied to one of two others, which only the description tells apart."""

    def network():
        first, second = torch.nn.LayerNorm(32), torch.nn.LayerNorm(32)
        return torch.nn.Sequential(torch.nn.Linear(128, 32), first, second, first).half()

    model = network()
    model[0].weight.data[:, ::2] = 0
    model[1].weight.data.normal_()
    ops.convert(model, format, min_weights=0)
    assert isinstance(model[0], ops.PackedLinear)
    ops.save(model, path := folder / "a.safetensors")

    def read():
        untied = network()
        untied[3] = torch.nn.LayerNorm(32).half()
        return _computed(untied, path)

    return path, read


def sparse_weights(folder):
    return packed_weights(folder, "sparse")


def float4_weights(folder):
    return packed_weights(folder, "nvfp4")


def checkpoint_config(folder):
    tensors = {"0.weight": values(32, 128).mul(99).char(), "0.weight_scale": torch.ones(32, 1)}
    safetensors.torch.save_file(tensors, folder / "a.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
    written(folder / "a.safetensors.index.json", index)
    group = {"targets": ["re:0"], "weights": {"num_bits": 8, "strategy": "channel"}}
    group["input_activations"] = {"strategy": "token", "dynamic": True}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["head"]}
    config = {"quantization_config": config | {"config_groups": {"all": group}}}

    def read():
        model = torch.nn.Sequential(torch.nn.Linear(128, 32, bias=False)).half()
        return library_of_checkpoint(folder), _computed(model, folder)

    return written(folder / "config.json", config), read


def checkpoint_index(folder):
    return folder / "a.safetensors.index.json", checkpoint_config(folder)[1]


def checkpoint_tensors(folder):
    return folder / "a.safetensors", checkpoint_config(folder)[1]


def table(folder):
    path = copy_of("table-1.table", folder)

    def read():
        rows = ops.PackedTable.load(path, device="cpu")[:]
        return rows.shape, rows.view(torch.uint8).tolist()

    return path, read


def index(folder):
    path = copy_of("index-1.ivf", folder)

    def read():
        loaded = IVFIndex.load(path, device="cpu")
        distances, ids = loaded.search(np.ones((2, loaded.d), np.float32), 60)
        assert ids.min() >= -1 and ids.max() < loaded.ntotal
        return distances.tolist(), ids.tolist()

    return path, read


def plan(folder):
    path = Path(shutil.copy(SAMPLES / "package-1" / "plan.json", folder))

    def read():
        saved = Saved.read(path)
        return saved.plans, str(saved.report), saved.example, saved.weights

    assert render(read()[0])
    return path, read


def exported_program(folder):
    """Only its description is ours to read. The rest is for torch, whose errors are caught."""
    path = folder / "a.pt2"
    torch.export.save(torch.export.export(torch.nn.ReLU(), (values(2),)), str(path))
    return path, lambda: sorted(archives._devices(path))


def lineage(folder):
    path = copy_of("lineage-1.json", folder)
    return path, lambda: (str(found := Lineage.read(path)), [each.text for each in found.skills])


def definition(folder):
    path = written(folder / "a.json", files.DEFINITION)
    lines = files.save(folder / "a.jsonl", files.workload(3), files.wrapped(files.workload(5)))

    def read():
        found = Definition.read(path)
        return [Task.of(found, each).problem_text() for each in read_workloads(lines, found)]

    return path, read


def workloads(folder):
    return folder / "a.jsonl", definition(folder)[1]


def solution(folder):
    sources = {"main.py": "def run(x): ...", "parts/more.py": ""}
    path = written(folder / "a.json", files.solution(sources, compile_options={"cflags": ["-O2"]}))

    def read():
        found = Solution.read(path)
        found.check_runs_here(on_gpu=True)
        return candidate_text(found), [text.encode() for text in found.sources.values()]

    return path, read


def problem(folder):
    path = Path(shutil.copy(EXAMPLES / "conv_block.py", folder))
    return path, lambda: read_source(path).strip()


def submitted_kernel(folder):
    path = written(folder / "a.py", '# größer\nSOURCE = """a\nb"""\n')
    return path, lambda: as_module(read_kernel(path)).strip()


def prompt_lines(folder):
    path = written(folder / "a.jsonl", '"Grüße"\n[1, 2]\n[{"role": "user", "content": "a"}]\n')
    return path, lambda: [*_prompts_in(path).values()]


def plain_prompts(folder):
    path = written(folder / "a.txt", "Grüße\n  Two\n")
    return path, lambda: [*_prompts_in(path).values()]


def config(folder):
    path = copy_of("config-1.toml", folder)
    return path, lambda: asdict(read_config(path))


def chats(folder):
    path = copy_of("training-1", folder) / records.CHATS
    return path, lambda: records.lines_of(records.read_chats(path))


def forecasts(folder):
    path = copy_of("training-1", folder) / records.FORECASTS
    return path, lambda: records.lines_of(records.read_questions(path))


def exercises(folder):
    path = copy_of("training-1", folder) / records.TASKS

    def read():
        tasks = [each.task for each in records.read_exercises(path)]
        return [(each.id, each.best_ms / 2, each.device, prompts.task_text(each)) for each in tasks]

    return path, read


def skills(folder):
    path = copy_of("training-1", folder) / "skills.json"
    [exercise] = records.read_exercises(path.with_name(records.TASKS))

    def read():
        found = Skills.starting(DaVinci(model="a/b", data=None, out=None, steps=1, skills=path))
        return [(each.text, each.applies_to(exercise.task, "triton")) for each in found.all]

    return path, read


def steps(folder):
    path = copy_of("steps-1", folder) / "train.jsonl"
    return path, lambda: [*step_chats(path.parent)]


def answers(folder):
    path = copy_of("training-run-1", folder) / "samples" / "000000.json"

    def read():
        found = evaluation.read_answers(path, ["bdd9fb7ef2"] * 2)
        return [(each.reply.strip(), each.grade.gain + each.grade.own_share) for each in found]

    return path, read
