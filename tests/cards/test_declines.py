"""A card without our kernels gets PyTorch's, or an error that names it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kernelwright import checkup
from kernelwright.apps.least_squares.evaluation import runner_for
from kernelwright.apps.least_squares.plain import PlainRunner
from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target, device_or_current, resolve_device
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.decode.choosing import engine_for
from kernelwright.decode.sampling import sampler
from kernelwright.decode.sampling.settings import Sampling
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.mma import WarpProduct
from kernelwright.measure.hardware.tl_dot import TritonProduct
from kernelwright.ops import settings
from kernelwright.ops.attention.problems import Dense
from kernelwright.ops.attention.routes import dense_route
from kernelwright.optimizer import saved
from kernelwright.optimizer.criteria import Rejected
from kernelwright.optimizer.plan import Guards, Operator, Plan
from kernelwright.overlap import gemm
from kernelwright.runtime import dispatch
from kernelwright.runtime.epilogues import epilogue_keeps_nan
from tests.compiler.test_hazards import left_factors
from tests.support import TF32, region_of

CARD = torch.device("cuda", 0)
# ROCm gives these the capabilities 9.0 and 9.4.
CARDS = {"Tesla T4": (7, 5), "AMD Instinct MI250X": (9, 0), "AMD Instinct MI300X": (9, 4)}
ONLY_AMD = pytest.mark.parametrize("card", [*CARDS][1:], indirect=True)


@pytest.fixture(params=CARDS)
def card(request, monkeypatch):
    """Its name. Torch then answers as it would beside that card."""
    name, (major, minor) = request.param, CARDS[request.param]
    properties = SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=40)
    if "AMD" in name:
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch.version, "cuda", None)
    else:
        properties.shared_memory_per_block_optin = 2**16
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_properties": properties, "get_device_capability": (major, minor)}
    settings.target_of.cache_clear()
    with monkeypatch.context() as patches:
        for function, answer in answers.items():
            patches.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        yield name
    settings.target_of.cache_clear()


def test_the_library_runs_its_references(card):
    assert not settings.has_kernels(CARD) and runner_for(CARD) is PlainRunner
    masked = Dense(1, 8, 8, 256, 256, 64, 64, torch.float16, mask_bytes=1)
    assert dense_route(masked, CARD, False) == ("reference", "the kernels need sm_80 or later")
    assert "needs an sm_90 card" in gemm.refusal(SimpleNamespace(device=CARD))
    assert not epilogue_keeps_nan(CARD)


def test_decoding_names_the_card(card):
    with pytest.raises(BadInput, match=f"sm_80 or later, not the {card}"):
        engine_for(SimpleNamespace(device=CARD, most_positions=8), 8)


@ONLY_AMD
def test_whatever_chooses_a_device_names_an_amd_card(card, monkeypatch):
    memory = SimpleNamespace(seed=SimpleNamespace(device=CARD))
    monkeypatch.setattr(sampler, "Memory", lambda *_: memory)
    for choose in (
        lambda: resolve_device(None),
        lambda: resolve_device("cuda:0"),
        lambda: device_or_current(None),
        lambda: sampler.Sampler(Sampling(), 8, CARD),
        checkup._cards,
    ):
        with pytest.raises(BadInput, match=f"cuda:0 is the {card}, and only NVIDIA's"):
            choose()
    assert resolve_device("cpu").type == "cpu" and Target.of(CARD) == Target(card)


def test_a_plan_for_sm_90_runs_the_original_code(card, monkeypatch):
    monkeypatch.setattr(dispatch, "main_device", lambda _: CARD)
    dispatcher = dispatch.Dispatcher({}, device_type="cuda", inputs="", capability=90)
    assert dispatcher._misfit(torch.nn.Identity(), []) == "the kernels were built for sm_90"


@pytest.mark.long
@pytest.mark.parametrize("route", [TritonProduct, WarpProduct])
def test_a_type_that_a_card_lacks_raises_what_the_probe_records(route):
    with pytest.raises(Exception, match=r"fp8e4nv not supported|requires \.target sm_89"):
        route(FORMATS["float8_e4m3fn"], torch.device("cpu"), Target.named("sm_80")).machine_code()


@pytest.mark.long
def test_a_plan_that_would_race_on_its_new_card_is_refused():
    function, inputs, steps = left_factors()["a reshaped box"]
    schedule = Schedule.parse(f"tile(128,64,32) pipeline(4) {steps}")
    program = generate(region_of(function, inputs, TF32)[0], schedule)
    hasty = replace(program.kernels[-1], source=program.kernels[-1].source.replace("awaited(", "("))
    operators = (Operator(replace(program, kernels=(hasty,)), (), (), False),)
    saved._refuse_hazards(Plan("moved", Guards("cuda", "", capability=120), operators=operators))
    with pytest.raises(Rejected, match="overwrites a factor"):
        saved._refuse_hazards(Plan("moved", Guards("cuda", "", capability=90), operators=operators))
