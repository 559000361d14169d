import ast
import collections
import contextlib
import itertools
from contextlib import nullcontext

import pytest

from benchmarks.mutants import figure, study
from benchmarks.mutants.faults import KINDS, faults_in
from benchmarks.mutants.study import Oracle, Specimen, Study, drawn
from benchmarks.mutants.subjects import SUBJECTS, candidate_source
from kernelwright.base.errors import KernelwrightError

ORIGIN = {"device": "a card", "software": {"torch": "2"}, "commit": "c" * 40}


def original(index=0):
    return Specimen(SUBJECTS[index][0], candidate_source(*SUBJECTS[index]))


def test_mutants_differ_in_one_line_and_the_kinds_take_turns():
    mutants = list(itertools.islice(drawn([original(1), original(8)]), 60))
    assert collections.Counter(m.fault.kind for m in mutants) == dict.fromkeys(KINDS, 12)
    assert len({mutant.source for mutant in mutants}) == len(mutants)
    for mutant in mutants:
        ast.parse(mutant.source)
        pairs = zip(mutant.source.splitlines(), mutant.original.splitlines(), strict=True)
        assert sum(ours != theirs for ours, theirs in pairs) == 1


def test_the_oracle_tells_what_a_fault_does(device):
    subject = original()
    faults = faults_in(subject.source)
    bias = next(fault for fault in faults if fault.before == "acc + bias")
    launch = next(fault for fault in faults if "num_warps" in fault.before)
    effects = [
        (bias, "acc", "values"),
        (bias, "(bias + 1.0) + acc - 1.0", "none"),  # only its rounding differs
        (bias, "acc + nonsense", "invalid"),
        (launch, "None", "non-finite"),
        (launch, "__import__('os').abort()", "crash"),
    ]
    with contextlib.closing(Oracle(str(device))) as oracle:
        for fault, after, effect in effects:
            planted = type(fault)(**vars(fault) | {"after": after})
            mutant = Specimen(subject.case, subject.original, planted)
            assert oracle.effect_of(mutant)["effect"] == effect, after


def test_a_study_resumes_and_minds_its_deadline(warm_pool, monkeypatch):
    monkeypatch.setattr(study, "Pool", lambda *_, **__: nullcontext(warm_pool))
    rows = Study("cpu", "here", judges=1, timeout=None).rows(SUBJECTS[:1], 1)
    result = figure.summary(rows)
    assert (result["changed"], result["rejected"], result["unmutated_rejected"]) == (1, 1, 0)
    out_of_time = Study("cpu", "here", judges=1, timeout=0)
    assert out_of_time.rows(SUBJECTS[:1], 1) == rows  # nothing is left to run
    with pytest.raises(KernelwrightError, match="2 verdicts; run it again"):
        out_of_time.rows(SUBJECTS[:1], 2)


def test_only_mutants_that_change_the_result_count_and_survivors_are_shown():
    def row(effect, **verdict):
        place = {"problem": "p", "kind": "bounds", "before": "37", "after": "36"}
        return place | {"effect": effect} | verdict

    rows = [row("none"), row("invalid"), row("non-finite", verdict="accepted")]
    rows += [row(effect, verdict="rejected") for effect in study.CHANGES]
    rows += [{"kind": "unmutated", "verdict": verdict} for verdict in ("accepted", "rejected")]
    result = figure.summary(rows)
    assert (result["value"], result["unmutated_rejected_share"]) == (0.75, 0.5)
    page = figure.section([result | ORIGIN])
    assert "| bounds | 6 | 1 | 1 | 4 | 3 |" in page
    assert "| p | bounds | `37` | `36` | non-finite |" in page
