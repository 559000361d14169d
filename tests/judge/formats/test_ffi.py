import json
import sys

import pytest

from tests.judge.formats.files import solution, workload, wrapped
from tests.judge.formats.test_solution import check

# The C interface compiles in a moment, where the C++ headers take seconds.
AFFINE = """
#include <tvm/ffi/c_api.h>
#include <last.h>
static DLTensor *tensor(const TVMFFIAny *any) {
    if (any->type_index == kTVMFFIDLTensorPtr) return (DLTensor *)any->v_ptr;
    return (DLTensor *)((char *)any->v_obj + sizeof(TVMFFIObject));
}
extern "C" int __tvm_ffi_run(void *, const TVMFFIAny *args, int32_t, TVMFFIAny *) {
    auto data = [&](int i) { return (float *)tensor(args + i)->data; };
    float *x = data(0), *gain = data(1), shift = args[2].v_float64, *y = data(3), *sums = data(4);
    for (int row = 0; row < tensor(args)->shape[0]; row++) {
        sums[row] = 0;
        for (int i = 0; i < 8; i++) y[row * 8 + i] = x[row * 8 + i] * gain[i] + shift;
        for (int i = 0; i <= last(); i++) sums[row] += y[row * 8 + i];
    }
    return 0;
}
"""
RETURNING = """
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
using namespace tvm::ffi;
Array<Tensor> affine(TensorView x, TensorView gain, double shift) {
    auto y = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {x.size(0), 8}, x.dtype(), x.device());
    auto sums = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {x.size(0)}, x.dtype(), x.device());
    auto data = [](auto &tensor) { return (float *)tensor.data_ptr(); };
    for (int row = 0; row < x.size(0); row++) {
        data(sums)[row] = 0;
        for (int at = row * 8; at < row * 8 + 8; at++)
            data(sums)[row] += data(y)[at] = data(x)[at] * data(gain)[at % 8] + shift;
    }
    return {y, sums};
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, affine);
"""
CUDA = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
using tvm::ffi::TensorView;
__global__ void affine(const float *x, const float *gain, float shift, float *y, float *sums) {
    float sum = 0;
    for (int at = blockIdx.x * 8; at < blockIdx.x * 8 + 8; at++)
        sum += y[at] = x[at] * gain[at % 8] + shift;
    sums[blockIdx.x] = sum;
}
void launch(TensorView x, TensorView gain, double shift, TensorView y, TensorView sums) {
    auto data = [](TensorView tensor) { return (float *)tensor.data_ptr(); };
    auto stream = (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, x.device().device_id);
    affine<<<x.size(0), 1, 0, stream>>>(data(x), data(gain), shift, data(y), data(sums));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, launch);
"""


def affine(header="static int last() { return 7; }", **spec):
    return solution({"main.cpp": AFFINE, "last.h": header}, language="cpp", **spec)


def evaluation(folder, fields, status=0, device="cpu"):
    pytest.importorskip("tvm_ffi")
    out = folder / "traces.jsonl"
    check(folder, [wrapped(workload())], fields, "--out", out, status=status, device=device)
    return json.loads(out.read_text().splitlines()[-1])["evaluation"]


def test_destinations_are_filled_after_a_killed_build(tmp_path, monkeypatch):
    home, compiler = tmp_path / "home", tmp_path / "compiler"
    # Its first link leaves half a library, and takes ninja down before that can tidy up.
    compiler.write_text(f"""#!/bin/sh
        case "$*" in *-shared*) mkdir '{tmp_path}/killed' && {{
            echo half > solution.so
            ninja=$PPID
            [ "$(cat /proc/$ninja/comm)" = ninja ] || ninja=$(cut -d' ' -f4 /proc/$ninja/stat)
            [ "$(cat /proc/$ninja/comm)" = ninja ] && kill -9 $ninja
            exit
        }};; esac
        exec c++ "$@"
    """)
    compiler.chmod(0o755)
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(home))
    monkeypatch.setenv("CXX", str(compiler))
    assert evaluation(tmp_path, affine())["status"] == "PASSED"  # the compile stage was killed
    [library] = home.glob("builds/*/extensions/*/solution.so")
    assert (tmp_path / "killed").exists() and library.read_bytes().startswith(b"\x7fELF")


def test_outputs_may_be_returned(tmp_path, warm_pool):
    fields = solution({"main.cc": RETURNING}, language="cpp", destination_passing_style=False)
    assert evaluation(tmp_path, fields)["status"] == "PASSED"


@pytest.mark.parametrize(
    ("header", "status", "cause"),
    [
        ("static int last() { return 6; }", "INCORRECT_NUMERICAL", "sums"),
        ("static int last() { return seven; }", "COMPILE_ERROR", "seven"),
        ("int last();", "COMPILE_ERROR", "undefined symbol"),
    ],
)
def test_faults_are_told_apart(tmp_path, header, status, cause, warm_pool):
    found = evaluation(tmp_path, affine(header), status=1)
    assert found["status"] == status and cause in found["log"]


@pytest.mark.gpu
def test_cuda_fills_its_destinations(tmp_path):
    fields = solution({"kernel.cu": CUDA}, language="cuda")
    assert evaluation(tmp_path, fields, device="cuda:0")["status"] == "PASSED"


def test_without_the_package_there_is_no_verdict(tmp_path, monkeypatch, warm_pool):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert "kernelwright[formats]" in check(tmp_path, [workload()], affine(), status=2)["error"]


def test_a_home_that_tvm_ffi_cannot_build_in_is_refused(tmp_path, monkeypatch, warm_pool):
    pytest.importorskip("tvm_ffi")
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "my home"))
    assert "KERNELWRIGHT_HOME" in check(tmp_path, [workload()], affine(), status=2)["error"]
