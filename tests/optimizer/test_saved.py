"""Saving a plan and loading it again."""

import copy
import io
import json
from dataclasses import dataclass

import pytest
import torch

import kernelwright as kw
from kernelwright.optimizer import api, saved
from kernelwright.optimizer.job import Job
from tests.optimizer.models import ConvBn, Encoder, Mlp, Pair, rows, tokens


@pytest.fixture
def folder(tmp_path, device):
    fast = Pair.of(Mlp().to(device).eval(), rows().to(device), budget=0).fast
    return kw.export(fast, tmp_path / "my plans")


@pytest.fixture
def verifications(monkeypatch):
    """From here on nothing may be searched."""
    jobs, verify = [], Job.verify
    monkeypatch.setattr(api, "run_pipeline", None)
    monkeypatch.setattr(Job, "verify", lambda job, *given: jobs.append(job) or verify(job, *given))
    return jobs


def loaded(folder, model, *example):
    return Pair(kw.load(folder, model, *example), copy.deepcopy(model))


def edit(folder, change):
    fields = json.loads((folder / "plan.json").read_text())
    change(fields)
    (folder / "plan.json").write_text(json.dumps(fields))


def test_a_plan_is_restored_for_other_weights_without_search_or_check(
    folder, verifications, device
):
    text = (folder / "plan.json").read_text()
    (folder / "plan.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded(folder, Mlp().to(device).eval()).planned(rows().to(device))
    assert verifications == []


@pytest.mark.parametrize("changed", ["device", "triton"])
def test_it_is_verified_again_where_something_has_changed(folder, verifications, changed, device):
    edit(folder, lambda fields: fields["environment"].update({changed: "another"}))
    pair = loaded(folder, Mlp().to(device).eval())
    pair.planned(rows().to(device))
    assert len(verifications) == 1
    assert "not timed here" in kw.report(pair.fast)["summary"]

    def spoil(fields):
        for kernel in fields["plans"][0]["operators"][0]["program"]["kernels"]:
            kernel["source"] = kernel["source"].replace("max_nan(", "min_nan(")

    edit(folder, spoil)
    with pytest.raises(kw.BadInput, match="has changed since it was verified"):
        kw.load(folder, Mlp().to(device).eval())
    edit(folder, lambda fields: fields.pop("checksum"))
    edit(folder, lambda fields: fields.update(environment=saved.environment(device)))
    with pytest.raises(kw.KernelwrightError, match=r"optimize again.*worst error"):
        kw.load(folder, Mlp().to(device).eval())


def test_buckets_and_integer_inputs_are_verified_again_too(tmp_path, monkeypatch):
    fast = Pair.of(Encoder().eval(), *tokens(3, 5), shapes="2:4").fast
    kw.export(fast, tmp_path)
    monkeypatch.setattr(api, "environment", lambda device: {})
    loaded(tmp_path, Encoder().eval()).planned(*tokens(4, 5))


@dataclass
class Batch:
    x: torch.Tensor


class Batched(Mlp):
    def forward(self, batch):
        return self.features(batch.x)


def test_an_example_that_cannot_be_outlined_is_asked_for(tmp_path, monkeypatch):
    kw.export(Pair.of(Batched().eval(), Batch(rows())).fast, tmp_path)
    monkeypatch.setattr(api, "environment", lambda device: {})
    with pytest.raises(kw.BadInput, match="example_inputs"):
        kw.load(tmp_path, Batched().eval())
    loaded(tmp_path, Batched().eval(), [Batch(rows())]).planned(Batch(rows()))


def test_torch_save_keeps_the_plan(device):
    pair, file = Pair.of(Mlp().to(device).eval(), rows().to(device), budget=0), io.BytesIO()
    torch.save(pair.fast, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    Pair(again, pair.eager).planned(rows().to(device))
    assert kw.report(pair.fast)["calls"]["planned"] == 0
    shallow = copy.copy(pair.fast)
    assert type(shallow) is type(pair.fast) and shallow.linear is pair.fast.linear


def test_what_cannot_be_loaded_is_named(tmp_path, monkeypatch):
    folder = kw.export(Pair.of(Mlp().eval(), rows()).fast, tmp_path / "out")

    def refused(message, path=folder, model=None):
        with pytest.raises(kw.BadInput, match=message):
            kw.load(path, model or Mlp())

    refused("other weight shapes", model=ConvBn())
    refused("No such file", tmp_path)
    refused("folder and then the model", Mlp())
    refused("as a saved plan", folder / "report.json")
    edit(folder, lambda fields: [fields.pop("checksum"), fields["report"].pop("regions")])
    refused("the plan raised KeyError: 'regions'")
    edit(folder, lambda fields: fields.update(format=2))
    refused("format 2")
    for text in ("", "[]", "[" * 100_000):
        (folder / "plan.json").write_text(text)
        refused("as a saved plan")
    monkeypatch.setattr(saved, "MOST_BYTES", 10)
    refused("larger than")
