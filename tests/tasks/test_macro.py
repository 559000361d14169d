import pytest

from kernelwright.tasks.macro import macro_score


def runs(*results):
    """A number is an accepted run's speedup."""
    return {
        str(index): {"status": result, "speedup": None}
        if isinstance(result, str)
        else {"status": "accepted", "speedup": result}
        for index, result in enumerate(results)
    }


def test_only_fully_right_models_bring_their_speedup():
    total = macro_score([runs(4.0, 1.0), runs(8.0), runs(100.0, "rejected"), runs()])
    assert total == pytest.approx(
        {"speedup": 4, "correctness": 2.5 / 3, "coverage": 0.5, "score": 4 * 2.5 / 3 * 0.5}
        | {"models": 4, "unscored_models": 0}
    )


@pytest.mark.parametrize("status", ["unavailable", "unjudged"])
def test_what_is_not_the_candidates_fault_is_not_scored(status):
    total = macro_score([runs(2.0), runs(3.0, status)])
    assert (total["score"], total["unscored_models"]) == (pytest.approx(2), 1)
    assert macro_score([runs(status)])["score"] is None


def test_nothing_right_scores_zero_and_nothing_timed_has_no_score():
    assert macro_score([runs("rejected")])["score"] == macro_score([runs()])["score"] == 0
    untimed = macro_score([runs("accepted")])
    assert (untimed["score"], untimed["coverage"]) == (None, 1)
