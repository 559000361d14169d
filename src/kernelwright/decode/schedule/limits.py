"""The shapes that the kernels take."""

from kernelwright.decode.schedule.step import DENSE, Shape
from kernelwright.ops.linear.formats import INT8, MOST_COLUMNS, NVFP4

WEIGHTS = DENSE, INT8, NVFP4
DTYPES = "bfloat16", "float16", "float32"  # the last only on the CPU
MOST_LAYERS, MOST_HIDDEN, MOST_HEAD_DIM, MOST_VOCABULARY = 256, 16384, 128, 2**20


def shape_flaws(shape: Shape) -> list[str]:
    sizes = {
        "num_hidden_layers": (shape.layers, 1, MOST_LAYERS),
        "hidden_size": (shape.hidden, 8, MOST_HIDDEN),
        "intermediate_size": (shape.intermediate, 8, MOST_COLUMNS),
        "num_attention_heads": (shape.heads, 1, MOST_COLUMNS // MOST_HEAD_DIM),
        "num_key_value_heads": (shape.key_heads, 1, shape.heads),
        "head_dim": (shape.head_dim, 16, MOST_HEAD_DIM),
        "vocab_size": (shape.vocabulary, 1, MOST_VOCABULARY),
    }
    found = [
        f"{name} is {size}, and must be from {unit} to {most}" + f", by {unit}" * (unit > 1)
        for name, (size, unit, most) in sizes.items()
        if size % unit or not unit <= size <= most
    ]
    if not found and shape.heads % shape.key_heads:
        found.append("num_key_value_heads must divide num_attention_heads")
    if shape.dtype not in DTYPES:
        found.append(f"the type must be one of {', '.join(DTYPES)}")
    if not {shape.weights, shape.head_weights} <= {*WEIGHTS}:
        found.append(f"weights must be one of {', '.join(WEIGHTS)}")
    return found
