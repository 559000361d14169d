"""Descriptors through which the tensor memory accelerator rounds float32 to TF32 as it copies.

This file needs only Triton: exports whose kernels use such a descriptor include it.
"""

import functools
from typing import Any

_TFLOAT32 = 11  # among the driver's types of a tensor map


@functools.cache
def _teach_triton_to_round() -> None:
    """Triton 3.6 lacks the flag that later versions have. Other descriptors stay as they were."""
    from triton.backends.nvidia import driver

    make = driver.make_tensordesc_arg

    def heeding_the_flag(descriptor: Any, metadata: Any) -> Any:
        if getattr(descriptor, "round_f32_to_tf32", False):
            metadata = metadata | {"elem_type": _TFLOAT32}
        return make(descriptor, metadata)

    driver.make_tensordesc_arg = heeding_the_flag


def rounding_to_tf32(descriptor: Any) -> Any:
    if not hasattr(descriptor, "round_f32_to_tf32"):
        _teach_triton_to_round()
    descriptor.round_f32_to_tf32 = True
    return descriptor
