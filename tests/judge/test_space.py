import pytest
import torch

from kernelwright.judge.ruling import Expected, Ruler
from kernelwright.judge.space import Footprint, Space

GIB = 2**30
LINEAR = "self.fc = nn.Linear(64, 32)"
FREE = {"tight": 6 * GIB, "short": 2**20}


def test_an_activation_of_six_gibibytes_stays_on_a_large_card_only():
    footprint = Footprint(6 * GIB, 0, 6 * GIB, 0)
    assert [footprint.space(free * GIB) for free in (22, 76, 400)] == [*reversed(Space)]


def test_thinned_results_still_tell_inputs_apart():
    def expected(values):
        return Expected({"output": values}, {"output": values.double()}).thinned(500)

    ruler, pairs = Ruler(torch.device("cpu")), torch.tensor([0.0, 1.0]).repeat(4096)
    one, other = (expected(torch.randn(3, 8192) * pairs) for _ in range(2))
    assert 100 < one.allowed["output"].numel() <= 500 and ruler.can_tell(one, other)
    assert not ruler.can_tell(one, one)


@pytest.fixture
def judge_within(judge_code, judges):
    def check(space, candidate=None, **options):
        # The problem is imported where the judge asks how much memory is free.
        pretence = f"torch.cuda.mem_get_info = lambda device: ({FREE[space]},) * 2"
        rows = 2**20 if space == "tight" else 2**14
        given = {"init": LINEAR, "sizes": pretence, "inputs": f"[torch.randn({rows}, 64)]"}
        return judge_code("return self.fc(x)", candidate, device="cuda", **given, **options)

    yield check
    judges("cuda").close()


@pytest.mark.gpu
@pytest.mark.parametrize("space", FREE)
def test_a_crowded_card_gives_the_same_verdicts(space, judge_within):
    for backward in (False, True):
        verdict = judge_within(space, timed=True, backward=backward)
        assert verdict.accepted and verdict.speedup > 0, verdict.reason
        assert (verdict.shapes[0].space, verdict.too_constant) == (space, False)
    assert judge_within(space, "y = self.fc(x)\ny[9999, -1] = 9\nreturn y").index == [9999, 31]
    assert judge_within(space, "y = self.fc(x)\nx[-1, -1] = 9\nreturn y").fault == "contract"


@pytest.mark.gpu
def test_a_candidate_that_lacks_memory_gets_the_judges_share(judge_within, tmp_path):
    once = f"""
    if not os.path.exists({str(tmp_path / "tried")!r}):
        os.mkdir({str(tmp_path / "tried")!r})
        torch.empty(2**40, device=x.device)
    return self.fc(x)
    """
    verdict = judge_within("tight", once)
    assert verdict.accepted and verdict.shapes[0].space == "short"
    assert judge_within("tight", "return torch.empty(2**40, device=x.device)").fault == "limit"
