from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.space import starting_points
from kernelwright.measure.floor import STRICT_FLOAT32
from kernelwright.measure.hardware import ceilings, products
from kernelwright.measure.hardware.ceilings import ceiling, is_known, measured_target
from kernelwright.measure.hardware.library import LibraryProduct
from kernelwright.measure.hardware.readings import store_of
from kernelwright.search.cost import CostModel
from kernelwright.search.lab import Lab
from kernelwright.search.work import region_work
from tests.support import region_of

CPU, CARD, HOPPER = torch.device("cpu"), torch.device("cuda:0"), Target.named("sm_90")


@pytest.fixture(autouse=True)
def small_products(monkeypatch):
    monkeypatch.setattr(products, "CPU_SIDE", products.SLOW_CPU_SIDE)


def test_a_ceiling_is_measured_once_and_stored_with_its_provenance(device, monkeypatch):
    assert not is_known("float32", device)
    value = ceiling("float32", device)
    monkeypatch.setattr(ceilings, "DeviceLock", None)
    assert is_known("float32", device) and ceiling("float32", device) == value
    record = store_of(device).reading("matrix rate/float32/torch")
    side, median = int(record["shape"].split("x")[0]), sorted(record["samples_ms"])[3]
    assert value == pytest.approx(2 * side**3 / (median / 1e3))
    assert record["device"] == Target.of(device).name and record["source_hash"]


@pytest.mark.parametrize("name", ["float32", "tf32", "graph launch"])
@pytest.mark.parametrize("tf32", [False, True])
def test_measuring_leaves_the_users_flags_and_random_numbers_alone(name, tf32, device):
    (settings := Settings(matmul_tf32=tf32)).apply()
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    with torch.autocast(device.type):
        assert ceiling(name, device) > 0
    assert Settings.current() == settings and torch.backends.cuda.matmul.allow_tf32 == tf32
    assert torch.equal(torch.rand(4, device=device), expected)


def one_wrong(left, right, out):
    torch.mm(left, right.T, out=out)[7, 9] += 1


@pytest.mark.parametrize(
    "multiply",
    [
        one_wrong,
        lambda left, right, out: torch.mm(left[:-1], right.T, out=out[:-1]),
        lambda left, right, out: torch.mm(left[:, 1:], right[:, 1:].T, out=out),
        lambda left, right, out: torch.mm(right, left.T, out=out),
        lambda left, right, out: out.zero_(),
    ],
)
def test_a_wrong_product_gives_no_ceiling(multiply, monkeypatch):
    monkeypatch.setattr(LibraryProduct, "multiply", staticmethod(multiply))
    with pytest.raises(KernelwrightError, match="ceiling of float32: the checksum failed"):
        ceiling("float32", CPU)
    assert not is_known("float32", CPU)


def test_an_unknown_ceiling_is_refused():
    with pytest.raises(BadInput, match="choose one of bandwidth"):
        ceiling("float7", CPU)


def probed_card(monkeypatch, **rates):
    monkeypatch.setattr(Target, "of", lambda _: HOPPER)
    records = {ceilings.experiment(name)[0].key: {"value": rate} for name, rate in rates.items()}
    store_of(CARD).set_readings(records)


def strict_region():
    return region_of(F.linear, (torch.empty(1024, 2048), torch.empty(2048, 2048)))[0]


@pytest.mark.parametrize(
    ("tf32", "best", "has_triple"), [(4e14, 4e14 / 3, True), (1e14, 5e13, False)]
)
def test_measured_rates_decide_on_three_passes(tf32, best, has_triple, monkeypatch):
    probed_card(monkeypatch, tf32=tf32, float32=5e13, bandwidth=3e12)
    lab, region = Lab(CARD, Settings(), workshop=None), strict_region()
    assert lab.target.tf32_gain == tf32 / 5e13 and ceiling(STRICT_FLOAT32, CARD) == best
    assert lab.floor(region_work(region)).ms == pytest.approx(2e3 * 1024 * 2048**2 / best)
    for halos in (False, True):
        starts = [*starting_points(region.computation, lab.target, halos)]
        assert starts and any(schedule.triple for schedule in starts) == has_triple


def test_a_card_without_both_rates_is_taken_as_before(monkeypatch):
    probed_card(monkeypatch, float32=5e13, tf32=None)
    assert measured_target(CARD) == HOPPER


def test_the_price_of_plain_float32_follows_the_measured_gain():
    computation, schedule = strict_region().computation, Schedule((128, 128, 16), 8, 3)
    unprobed, hopper, weak = (
        CostModel(computation, replace(HOPPER, tf32_gain=gain)).terms(schedule)["products"]
        for gain in (None, 409 / 51, 2.0)
    )
    assert hopper == pytest.approx(unprobed, rel=0.01) and weak == pytest.approx(unprobed / 4)
