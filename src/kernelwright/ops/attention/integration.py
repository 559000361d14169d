"""The way into transformers, which is imported only when it is asked for."""

from torch import nn

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require


def use_sparse_attention(model: nn.Module, *, indexer: bool = True, force: bool = False) -> None:
    """Switches a ``minimax_m3_vl`` model to our attention, and with ``indexer`` to our top-k.

    Its weights and their names stay. ``model.set_attn_implementation("sdpa")`` switches it back.
    """
    require("switching a model to sparse attention", "models", "transformers")
    try:
        from kernelwright.ops.attention import minimax
    except ImportError as error:
        advice = "pip install 'transformers>=5.27'"
        raise BadInput(f"this needs minimax_m3_vl as in transformers 5.27: {advice}") from error
    minimax.install(model, indexer, force)
