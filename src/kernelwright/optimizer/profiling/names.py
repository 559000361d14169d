"""What the name of a card's kernel tells about it."""

import functools
import re

_GENERATED = r"^\w+_[0-9a-f]{6}\w*_"  # a region's name, which may hold "conv", and then a role
_GROUPS = {
    "copy": "^Mem(cpy|set)",
    "layout": "(?i)nchwToNhwc|nhwcToNchw|AddPadding|tensorTransform|convertTensor"
    f"|{_GENERATED}pack_[a-z]+$",
    "product": rf"^triton_tem_|{_GENERATED}(product|halo|exact|direct)(_\d+)?$",
    "elementwise": rf"^triton_poi_|elementwise_kernel|{_GENERATED}sweep(_\d+)?$",
    "reduction": rf"^triton_(red|per)_|reduce_kernel|splitKreduce|{_GENERATED}combine(_\d+)?$",
    "attention": "flash_|fmha_|_sdpa_",
}
_PRODUCTS = re.compile(
    r"(?i)gemm|gemv|nvjet|xmma|fprop|dgrad|wgrad|winograd|conv(?!ert)|dot_kernel"
)
_NORMS = re.compile(r"(?i)norm|\bbn_|RowwiseMoments")
# CUTLASS, cuBLAS and cuDNN name the instruction, its shape or the type that only it takes.
_TENSOR_CORES = re.compile(
    r"tensorop|tensor\d+x\d+|wmma|gmma|[shid](884|1688|16816|8816|16832)|tf32|nvjet"
    r"|warpgroupsize|flash_(fwd|bwd|fprop|bprop)|fmha_cutlass|_sdpa_"
)
_CUDA_CORES = re.compile(
    r"simt|ffma|[sdh]gemm|gemv|gemmSN|gemmk1|dot_kernel|scudnn|conv_depthwise|conv2d_c1_k1"
    r"|grouped_direct|direct_kernel|convolve|dgrad_engine|wgrad_alg|_shmem_tiling"
)
_PYTORCHS_OWN = re.compile(r"^(?!.*(conv_depthwise|gemm)).*at::native::")
_SIDE_WORK = re.compile("flash_bwd_(dot_do_o|convert_dq)|splitkv_combine|workspace|ComputeOffsets")


@functools.cache
def group_of(kernel: str) -> str:
    for group, pattern in _GROUPS.items():
        if re.search(pattern, kernel):
            return group
    if _PRODUCTS.search(kernel) and not _PYTORCHS_OWN.search(kernel):
        return "product"
    return "norm" if _NORMS.search(kernel) else "other"


@functools.cache
def may_multiply(kernel: str) -> bool:
    """False for the kernels that prepare a product's factors or finish its result."""
    is_side_work = _PYTORCHS_OWN.search(kernel) or _SIDE_WORK.search(kernel)
    return not is_side_work and group_of(kernel) in ("product", "attention", "other")


@functools.cache
def uses_tensor_cores(kernel: str) -> bool | None:
    """None where the name does not say, as with a product that Triton compiled."""
    if not may_multiply(kernel):
        return False
    if _TENSOR_CORES.search(kernel):
        return True
    return False if _CUDA_CORES.search(kernel) else None
