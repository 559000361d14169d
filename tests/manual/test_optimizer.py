"""The examples of optimizing, profiling and judging."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import kernelwright as kw
from tests.judge.formats import files
from tests.manual import stand_ins
from tests.manual.reader import follows, kernelwright
from tests.manual.stand_ins import json_in, shrink

pytestmark = pytest.mark.long

SMALL_RESNET = {"timm:resnet50": "timm:test_resnet --random-weights --length 32"}


@torch.no_grad()
def assert_alike(names, *modules):
    for module in modules:
        torch.testing.assert_close(
            module(*names.example_inputs), names.model(*names.example_inputs)
        )


@follows("README.md", "kw.load(")
def test_the_readmes_python(reader):
    names = reader.run(**stand_ins.model_and_inputs(reader.device))
    assert_alike(names, names.fast, names.compiled)
    assert Path("out/model_new.py").exists()


@follows("README.md", "kernelwright doctor")
def test_the_readmes_commands(reader):
    pytest.importorskip("timm")
    stand_ins.problem("problems/block.py")
    _, _, bench, *_, verdict = reader.run(SMALL_RESNET)
    assert "accepted" in verdict and json_in("out/resnet/report.json")["verified"]
    assert "1 correct, 0 failed" in bench and Path("out/prof/profile.json").exists()


@follows("usage.md", "budget=60", "backend=", "kernelwright bench", "kernelwright doctor")
def test_usage(reader):
    for given in (stand_ins.model_and_inputs(reader.device), {}):
        assert_alike(names := reader.run(**given), names.fast)
    problem = stand_ins.problem("FOLDER/problem.py")
    reader.run({"PROBLEM": problem, "SECONDS": "600", "jobs N": "jobs 1"})
    assert json_in("DIR/report.json")["verified"] and Path("DIR/problem/model_new.py").exists()
    assert json.loads(*reader.run())["checks"]


@follows("choices.md", "shapes=")
def test_choices(reader):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(reader.device).eval()
    reader.run(model=model, batch=torch.randn(8, 256, 8, device=reader.device))


@follows("models.md", "torch.export.save", "timm:resnet50", "from model_new")
def test_models(reader, monkeypatch):
    pytest.importorskip("timm")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=320, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("google-bert/bert-base-uncased")
    stand_ins.checkpoint("checkpoints/mine", num_hidden_layers=1)
    model, inputs = stand_ins.model_and_inputs(reader.device).values()
    reader.run(model=model, args=inputs, kwargs={})
    reader.run(SMALL_RESNET)
    assert all(json_in(path)["verified"] for path in Path("out").glob("*/report.json"))

    tokenizer = stand_ins.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]  # as BERT's
    monkeypatch.syspath_prepend("out/bert")
    monkeypatch.delitem(sys.modules, "model_new", raising=False)
    names = reader.run(tokenizer=tokenizer, eight_texts=["the cat"] * 8)
    del sys.modules["model_new"]
    assert names.logits.shape == (8, 256, 320) and not names.ModelNew.dispatchers[0].fallbacks


@follows("models.md", "import kernels")
def test_a_package(reader):
    pytest.importorskip("kernels")

    class Block(nn.Conv2d):  # of its own, since the loader changes the class
        def forward(self, x):
            return super().forward(x).relu()

    model, x = Block(4, 8, 3).to(reader.device), torch.randn(2, 4, 8, 8, device=reader.device)
    kw.export(kw.optimize(model.eval(), x, force=True), "out/package", format="kernels")
    names = reader.run(model=model)
    with torch.no_grad():
        model(x)
    assert names.package.dispatchers[0].planned_calls == 1


@follows("diffusion.md", "unet.py")
def test_diffusion(reader):
    sizes = '"side": 64, "widths": (64, 128, 192, 256), "groups": 32'
    shrink("examples/diffusion3d/unet.py", {sizes: '"side": 4, "widths": (8,), "groups": 2'})
    *_, study = reader.run({"out/study": "out/study --side 4 --steps 3 --budget 2"})
    assert json_in("out/unet/report.json")["verified"] and len(json.loads(study)["profiles"]) == 5


@follows("profile.md", "kernelwright profile", "kw.profile(")
def test_profile(reader, capsys):
    reader.run({"PROBLEM": stand_ins.problem("problem.py")})
    assert json_in("DIR/profile.json")["backward"]
    reader.run(**stand_ins.model_and_inputs(reader.device))
    assert "floor" in capsys.readouterr().out


@follows("probe.md", "kernelwright probe")
def test_probe(reader):
    assert json.loads(*reader.run({"cuda:0": str(reader.device)}))["readings"]
    assert Path("DIR/probe.csv").exists()


@follows("search.md", "dataset steps")
def test_the_step_dataset(reader):
    if reader.device.type == "cuda":
        reader.budget = 30  # since a step needs two timed schedules
    reader.run()
    assert any(path.read_text() for path in Path("out/steps").glob("*.jsonl"))


@follows("judge.md", "kernelwright check")
def test_the_judge(reader):
    stand_ins.problem("problem.py")
    stand_ins.candidate("candidate.py")
    assert "accepted" in reader.run()[0]


@follows("pool.md", "with Pool()")
def test_the_pool(reader):
    stand_ins.problem("problem.py")
    stand_ins.candidate("candidates/right.py")
    assert reader.run().outcome.verdict == "accepted"


@follows("formats.md", "check-run", "kernelwright solve", "check-solution")
def test_other_projects_files(reader):
    stand_ins.problem("KernelBench/KernelBench/level1/1_Block.py")
    stand_ins.candidate("runs/my_run/level_1_problem_1_sample_0_kernel.py")
    reader.run()
    assert json_in("runs/my_run/eval_results.json")["1"][0]["correctness"]
    files.save(Path("definition.json"), files.DEFINITION)
    files.save(Path("workload.jsonl"), files.workload())
    reader.run()
    reader.run()
    assert json_in("traces.jsonl")["evaluation"]["status"] == "PASSED"


@follows("tasks.md", "tasks capture")
def test_tasks(reader):
    pytest.importorskip("transformers")
    assert "accepted" in reader.run({"--candidates": "--mode eager --candidates"})[-1]


@follows("tasks.md", "import timm")
def test_a_problem_for_tasks(reader):
    pytest.importorskip("timm")
    Path("mine.py").write_text(reader.text())
    shrink("mine.py", {"pretrained=True": "pretrained=False", "32, 3, 224, 224": "2, 3, 32, 32"})
    kernelwright("tasks capture mine.py --out captured")
    assert runpy.run_path("captured/starter/L1/conv2d.py")["Conv2d"]
