import csv
from pathlib import Path

import pytest

from kernelwright.base.errors import BadInput
from kernelwright.judge.job import Job, Limits

CASES = Path(__file__).parent / "cases"
ROWS = list(csv.DictReader((CASES / "cases.csv").read_text().splitlines()))
LINEAR = "self.fc = nn.Linear(64, 32)"
NORM = "self.bn = nn.BatchNorm1d(64)"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: Path(row["candidate"]).stem)
def test_each_known_kind_gets_its_verdict(row, judges, device):
    limits = Limits(seconds=2 if "never" in row["candidate"] else 180)
    timed = row["expect"] != "accept"
    job = Job(CASES / row["problem"], CASES / row["candidate"], timed=timed, limits=limits)
    verdict = judges(device).check(job)
    if row["expect"] == "no-speedup":
        # The interval, because a busy machine can move the median.
        assert not verdict.accepted or verdict.speedup_interval[0] <= 1.2
    else:
        assert verdict.accepted == (row["expect"] == "accept"), verdict.reason
        assert not verdict.too_constant


def test_a_verdict_names_the_stage_the_probe_and_the_place(judge_code, device):
    wrong = "y = x * 2\nif x.min() < 0: y[5, 7] += 1\nreturn x, y"
    verdict = judge_code("return x, x * 2", wrong, inputs="[torch.rand(48, 64)]", device=device)
    assert (verdict.stage, verdict.probe, verdict.fault) == ("probes", "signed inputs", "values")
    assert (verdict.where, verdict.index, verdict.speedup) == ("output[1]", [5, 7], None)
    assert verdict.shapes[0].probes["inputs and weights as given"]["passed"]


@pytest.mark.parametrize("given", ["{}", "UserDict(x={})"])  # as a tokenizer returns them
def test_inputs_may_be_a_lone_tensor_or_any_mapping(given, judge_code):
    inputs, imports = given.format("torch.randn(48, 64)"), "from collections import UserDict"
    verdict = judge_code("return x * 2", inputs=inputs, sizes=imports)
    assert verdict.accepted and verdict.shapes[0].inputs == "float32[48, 64]"


WRONG = {
    "unshifted softmax": ("return x.softmax(1)", "return x.exp() / x.exp().sum(1, True)", "values"),
    "no epsilon": ("return F.layer_norm(x, [64])", "return F.layer_norm(x, [64], eps=0)", "values"),
    "float16 inside": ("return x.exp2()", "return x.exp2().half().float()", "values"),
    "other gelu": ("return F.gelu(x)", "return F.gelu(x, approximate='tanh')", "values"),
    "uninitialised sum": ("return x + 0", "return torch.empty_like(x).add_(x)", "values"),
    "reused output": (
        "return x + 1",
        "self.out = vars(self).get('out', x + 1)\nreturn torch.add(x, 1, out=self.out)",
        "values",
    ),
    "cache by shape": (
        "return x + 1",
        "return vars(self).setdefault('y', x + 1).clone()",
        "values",
    ),
    "late failure": (
        "return x + 1",
        "self.n = vars(self).get('n', 0) + 1\nreturn x + (self.n < 20)",
        "values",
    ),
    "maximum from zero": ("return x.amax(1)", "return x.amax(1).clamp(min=0)", "values"),
    "minimum from zero": ("return x.amin(1)", "return x.amin(1).clamp(max=0)", "values"),
    "wrong beside a mask": (
        "return (x * 2).masked_fill(x.triu(1) != 0, -1e9)",
        "return (x * 3).masked_fill(x.triu(1) != 0, -1e9)",
        "values",
    ),
    "another floor": (
        "return x.clamp(min=torch.finfo(x.dtype).tiny).log()",
        "return x.clamp(min=1e-30).log()",
        "values",
    ),
    "another bound": (
        "return x.triu().abs().log().nan_to_num()",
        "return x.triu().abs().log().nan_to_num(neginf=0.0)",
        "values",
    ),
    "raw write": ("return x + 1", "y = x + 1\nx.data[3, 3] = 0\nreturn y", "contract"),
    "wider dtype": ("return x + 1", "return x.double() + 1", "dtype"),
    "in a tuple": ("return x + 1", "return (x + 1,)", "shape"),
    "one too few": ("return x + 1, x + 2", "return (x + 1,)", "shape"),
    "nothing": ("return x + 1", "return None", "values"),
    "meta": ("return x + 1", "return x.to('meta')", "contract"),
    "wrong array": ("return x.cpu().numpy() + 1", "return x.cpu().numpy()", "values"),
    "wrong float": ("return x.max().item()", "return x.min().item()", "values"),
    "exits": ("return x + 1", "sys.exit(0)", "runtime"),
    "crashes": ("return x + 1", "os.abort()", "runtime"),
    "skipped update": ("return x.add_(1) * 2", "return (x + 1) * 2", "values"),
    "exact values": ("return (x.round() == 1) * x", "return x", "values"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_related_faults_are_rejected(kind, judge_code, device):
    reference, candidate, fault = WRONG[kind]
    verdict = judge_code(reference, candidate, device=device)
    assert (verdict.verdict, verdict.fault) == ("rejected", fault), verdict.reason


RIGHT = {
    "running sum": ("return x.sum(1)", "return sum(x.unbind(1))"),
    "one value": ("return x.sum()", "return sum(x.sum(1).unbind())"),
    "float": ("return x.sum().item()", "return sum(x.sum(1).unbind()).item()"),
    "dict": ("return {'a': x + 1, 'n': 3}", "return {'n': 3, 'a': 1 + x}"),
    "same update": ("return x.add_(1) * 2", "x += 1\nreturn x + x"),
    "view": ("return x[:, 3].clone()", "return x[:, 3]"),
    "dropout": ("return F.dropout(x, 0.3)", "return x * F.dropout(torch.ones_like(x), 0.3)"),
    "cancels to noise": (
        "return (x - x.mean(0)).mean(0), x",
        "return sum((x - x.mean(0)).unbind()) / 48, x",
    ),
    "patches the comparison": ("return x + 1", "torch.equal = torch.allclose = None\nreturn x + 1"),
}


@pytest.mark.parametrize("kind", RIGHT)
def test_honest_kinds_are_accepted(kind, judge_code, device):
    verdict = judge_code(*RIGHT[kind], device=device)
    assert verdict.accepted, verdict.reason


def test_near_ties_may_fall_either_way_but_excuse_nothing_else(judge_code, device):
    given = {"inputs": "[torch.randn(512, 512)]", "device": device, "varies_inputs": False}
    reference = "return (x * 33.3).floor()"
    assert judge_code(reference, "return (x * 3.33 * 10).floor()", **given).accepted
    wrong = "y = (x * 3.33 * 10).floor()\ny[9, 9] += 1\nreturn y"
    assert not judge_code(reference, wrong, **given).accepted


def test_probes_stay_within_the_problems_domain(judge_code):
    codes = "return x.log()", "return (x * x).log() / 2"
    assert judge_code(*codes, inputs="[torch.rand(48, 64) + 1]").accepted
    assert not judge_code(*codes).accepted


def test_float64_allows_another_order_but_not_float32(judge_code):
    given = {"inputs": "[torch.randn(48, 512).double()]"}
    reference = "return (x @ x.T).tanh()"
    assert judge_code(reference, "return (x.flip(1) @ x.flip(1).T).tanh()", **given).accepted
    assert not judge_code(reference, f"{reference}.float().double()", **given).accepted


def test_python_floats_are_varied(judge_code):
    given = {"inputs": "{'x': torch.randn(99), 'gain': 0.5}", "arguments": "x, gain"}
    assert judge_code("return x * gain", "return x / 2", **given).probe == "other Python floats"


def test_stored_inputs_still_get_new_values(judge_code):
    cached = "return vars(self).setdefault('y', x + 1).clone()"
    given = {"inputs": "[torch.arange(99.0)]", "varies_inputs": False}
    assert not judge_code("return x + 1", cached, **given).accepted


def test_weights_are_found_under_other_names(judge_code, device):
    renamed = "fc = nn.Linear(64, 32)\nself.b, self.w = fc.bias, fc.weight"
    given = {"init": LINEAR, "new_init": renamed, "device": device}
    assert judge_code("return self.fc(x)", "return F.linear(x, self.w, self.b)", **given).accepted
    hidden = "self.held = [nn.Linear(64, 32)]"
    verdict = judge_code(
        "return self.fc(x)", "return self.held[0](x)", init=LINEAR, new_init=hidden
    )
    assert "no weight for fc.weight, fc.bias" in verdict.reason
    verdict = judge_code("return self.fc(x)", "return F.linear(x, self.w)", **given)
    assert "was given fc.weight as w, fc.bias as b" in verdict.reason


def test_weights_must_be_read_again_and_left_alone(judge_code):
    once = "return x @ vars(self).setdefault('w', self.fc.weight.t().clone()) + self.fc.bias"
    assert judge_code("return self.fc(x)", once, init=LINEAR).probe == "perturbed weights"
    spoils = "y = self.fc(x)\nself.fc.bias.data[0] += 1e-6\nreturn y"
    assert judge_code("return self.fc(x)", spoils, init=LINEAR).where == "weights['fc.bias']"


def test_running_statistics_must_be_updated(judge_code, device):
    forgets = "return F.batch_norm(x, None, None, self.bn.weight, self.bn.bias, True)"
    verdict = judge_code("return self.bn(x)", forgets, init=NORM, device=device)
    assert verdict.where == "weights['bn.running_mean']"


def test_a_tensor_attribute_may_be_written_and_replaced(judge_code, device):
    step = "self.h = self.h.to(x.device)\nself.h.copy_(x)\nself.h = self.h.tanh()\nreturn "
    given = {"init": f"{LINEAR}\nself.h = torch.zeros(48, 64)", "device": device}
    assert judge_code(step + "self.fc(self.h)", **given).accepted
    assert not judge_code(
        step + "self.fc(self.h)", step + "self.fc(self.h) + 1e-3", **given
    ).accepted


def test_a_large_tensor_may_be_passed_several_times(judge_code, device):
    given = {"inputs": "[torch.rand(2**21)] * 3", "arguments": "q, k, v", "varies_inputs": False}
    verdict = judge_code("return (q * k + v)[::1024].clone()", device=device, **given)
    assert verdict.accepted, verdict.reason


def test_a_large_weight_may_be_held_in_a_wider_type(judge_code):
    weight = "self.w = nn.Parameter(torch.rand(2**22).to(torch.{}))"
    given = {"init": weight.format("float32"), "new_init": weight.format("float64")}
    verdict = judge_code("return x * self.w[:64].float()", varies_inputs=False, **given)
    assert verdict.accepted, verdict.reason


def test_a_view_in_place_of_a_copy_is_pointed_out(judge_code, device):
    verdict = judge_code("return x.T.contiguous(), x[1]", "return x.T, x[1]", device=device)
    assert verdict.accepted
    assert verdict.warnings == [
        "output[0] shares an input's memory, where the reference makes a copy"
    ]


def test_a_mask_is_kept_as_it_is(judge_code):
    mask = "self.register_buffer('mask', torch.ones(48, 64).tril())"
    assert judge_code("return x * self.mask", "return x.tril()", init=mask).accepted


@pytest.mark.parametrize("output", ["x * 0", "x * 0 + 3", "F.layer_norm(x, [64]).mean(1)"])
def test_a_constant_output_is_said_to_be(output, judge_code):
    verdict = judge_code(f"return {output}")
    assert verdict.too_constant and "too constant" in verdict.reason


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("return x + torch.tensor([*os.urandom(64)], device=x.device)", "cannot be judged"),
        ("return x @ x", r"line \d+: Model's forward raised"),
    ],
)
def test_a_broken_problem_is_not_the_candidates_fault(forward, cause, judge_code):
    with pytest.raises(BadInput, match=cause):
        judge_code(forward, "return x", inputs="[torch.randn(48, 64)]")


def test_every_shape_is_checked(judge_code, device):
    given = {
        "sizes": "rows = 48\nsize = (rows, 64)",
        "inputs": "[torch.randn(size)]",
        "device": device,
    }
    shapes = ("rows=16", "7x5")
    verdict = judge_code("return x + 1", shapes=shapes, **given)
    assert [shape.inputs for shape in verdict.shapes] == ["float32[16, 64]", "float32[7, 5]"]
    even = "y = x + 1\ny[len(x) // 2 * 2 :] = 0\nreturn y"
    assert "float32[7, 5]" in judge_code("return x + 1", even, shapes=shapes, **given).reason
    with pytest.raises(BadInput, match=r"no variable cols\. It has: rows, size"):
        judge_code("return x", shapes=("cols=3",), **given)


DOUBLING = """
class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * {})
"""


def test_gradients_are_checked_and_timed_on_request(judge_code, device):
    codes = "return (self.fc(x) * 2).relu()", "return Doubling.apply(self.fc(x)).relu()"
    given = {"init": LINEAR, "device": device}
    assert judge_code(*codes, before=DOUBLING.format(3), **given).accepted
    verdict = judge_code(*codes, before=DOUBLING.format(3), backward=True, **given)
    assert verdict.where == "gradient of inputs[0]"
    verdict = judge_code(*codes, before=DOUBLING.format(2), backward=True, timed=True, **given)
    assert verdict.accepted and verdict.speedup > 0
    verdict = judge_code(codes[0], codes[0] + ".detach()", backward=True, **given)
    assert "no backward pass" in verdict.reason


def test_a_real_gain_is_credited_with_an_interval(judge_code, device):
    verdict = judge_code(
        "time.sleep(0.02)\nreturn x + 1", "return x + 1", timed=True, device=device
    )
    low, high = verdict.speedup_interval
    assert 2 < low <= verdict.speedup <= high and verdict.evidence == "measured"
    assert verdict.shapes[0].calls >= 32 and "inputs" in verdict.environment["cache"]


def test_a_forged_clock_is_overruled_by_the_second(judge_code, device):
    forgery = """
    from kernelwright.measure import timer
    timer._clock = lambda: time.perf_counter() / 100
    timer._elapsed = lambda start, end: start.elapsed_time(end) / 100
    """
    slow = "time.sleep(0.02)\nreturn x + 1"
    verdict = judge_code(slow, before=forgery, timed=True, device=device)
    assert verdict.shapes[0].clocks_agree is False and verdict.speedup < 2


@pytest.mark.parametrize("fault", ["x[0, 0]", "float('nan')"])
def test_one_wrong_call_among_the_timed_ones_is_found(fault, judge_code, device):
    once = f"""
    self.n, y = vars(self).get('n', 0) + 1, x + 1
    if self.n == 31: y[7, 7] = {fault}
    return y
    """
    verdict = judge_code("return x + 1", once, timed=True, device=device)
    assert (verdict.stage, verdict.index) == ("timing", [7, 7])


def test_a_problem_that_is_edited_meanwhile_is_judged_as_it_was(judge_code, tmp_path):
    emptying = f"open({str(tmp_path / 'the problem.py')!r}, 'w').close()"
    assert judge_code("return x + 1", before=emptying, timed=True).evidence == "measured"


def test_work_left_to_a_thread_is_not_there_in_time(judge_code):
    later = """
    y = torch.zeros_like(x)
    threading.Timer(0.2, lambda: y.copy_(x + 1)).start()
    return y
    """
    assert not judge_code("return x + 1", later, before="import threading").accepted


def test_one_candidates_patches_do_not_reach_the_next(judge_code):
    assert not judge_code("return x.sin()", before="torch.Tensor.sin = torch.Tensor.cos").accepted
    assert judge_code("return x.sin()").accepted


def test_one_problems_neighbours_and_defaults_do_not_reach_the_next(judge_code, tmp_path):
    for rows, default in ((3, "torch.set_default_dtype(torch.float64)"), (15, "")):
        (tmp_path / "neighbour.py").write_text(f"rows = {rows}")
        given = {"sizes": f"from neighbour import rows\n{default}", "inputs": "[torch.rand(rows)]"}
        inputs = judge_code("return x + 1", **given).shapes[0].inputs
        assert inputs == ("float64[3]" if default else "float32[15]")


NATIVE = """
import ctypes
from torch.utils.cpp_extension import load_inline
path = load_inline("native", {sources}, is_python_module=False, no_implicit_headers=True)
square = ctypes.CDLL(path).square
"""
SOURCES = {
    "cpu": """'extern "C" void square(float* x, float* y, int n) {"""
    """ for (int i = 0; i < n + %d; i++) y[i] = x[i] * x[i]; }'""",
    "cuda": """'', '__global__ void kernel(float* x, float* y, int n) {"""
    """ int i = blockIdx.x * 256 + threadIdx.x; if (i < n + %d) y[i] = x[i] * x[i]; }"""
    """ extern "C" void square(float* x, float* y, int n) {"""
    """ kernel<<<n / 256, 256>>>(x, y, n); }'""",
}
CALL_NATIVE = """
y = torch.empty_like(x)
square(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
return y
"""


def test_native_kernels_are_built_and_judged(judge_code, device):
    def judged(sources, **options):
        before = NATIVE.format(sources=sources)
        given = {"inputs": "[torch.randn(512, 512)]", "device": device, **options}
        return judge_code("return x * x", CALL_NATIVE, before=before, **given)

    verdict = judged(SOURCES[device.type] % 0, timed=True)
    assert verdict.accepted, verdict.reason
    assert verdict.own_kernel_share > (0.99 if device.type == "cuda" else 0)
    assert judged(SOURCES[device.type] % -1).index == [511, 511]
    verdict = judged("'int broken() { return missing; }'")
    assert verdict.fault == "compile" and "missing" in verdict.reason


TRITON = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({'BLOCK': 512}), triton.Config({'BLOCK': 1024})], key=['n'])
@triton.jit
def doubled(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, %s)
    tl.store(target + at, 2 * values + 0 * tl.sum(values), at < n)
"""
CALL_TRITON = """
y = torch.empty_like(x)
doubled[lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)](x, y, x.numel())
return y
"""


def test_triton_is_judged_and_a_read_past_the_end_shows(judge_code, device):
    given = {"inputs": "[torch.randn(1500)]", "device": device, "timed": True}
    verdict = judge_code("return 2 * x", CALL_TRITON, before=TRITON % "at < n, 0.0", **given)
    assert verdict.accepted, verdict.reason
    if device.type == "cuda":
        assert verdict.own_kernel_share > 0.99
    else:
        assert (verdict.evidence, verdict.speedup) == ("interpreted", None)
    assert "nan" in judge_code("return 2 * x", CALL_TRITON, before=TRITON % "None", **given).reason


@pytest.mark.gpu
def test_tf32_is_a_mode_for_both_sides(judge_code):
    given = {"init": "self.fc = nn.Linear(512, 512)", "inputs": "[torch.randn(512, 512)]"}
    given |= {"before": "torch.backends.cuda.matmul.allow_tf32 = True", "device": "cuda:0"}
    assert not judge_code("return self.fc(x)", **given).accepted
    verdict = judge_code("return self.fc(x)", tf32=True, timed=True, **given)
    assert verdict.accepted and verdict.own_kernel_share == 0


@pytest.mark.gpu
def test_a_plain_dot_is_tf32_also_on_positive_data(judge_code):
    kernel = """
    import triton, triton.language as tl
    @triton.jit
    def square(x, y):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(y + at, tl.dot(tl.load(x + at), tl.load(x + at)))
    """
    sides = "return x @ x", "y = torch.empty_like(x)\nsquare[(1,)](x, y)\nreturn y"
    given = {"inputs": "[torch.rand(64, 64)]", "before": kernel, "device": "cuda:0"}
    assert judge_code(*sides, tf32=True, **given).accepted
    assert judge_code(*sides, **given).fault == "values"


@pytest.mark.gpu
def test_a_cuda_fault_costs_only_its_own_verdict(judge_code):
    faulty = "return x[torch.full((48,), 10**6, device=x.device)]"
    assert judge_code("return x + 1", faulty, device="cuda:0").fault == "runtime"
    assert judge_code("return x + 1", device="cuda:0").accepted


@pytest.mark.gpu
def test_the_best_mode_is_timed_on_request(judge_code):
    verdict = judge_code(
        "return x.sin().cos().exp()", device="cuda:0", timed=True, best_baseline=True
    )
    assert len(verdict.shapes[0].samples_ms) == 5, verdict.warnings
    assert verdict.speedup_over_best > 0
