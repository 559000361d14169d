"""PyG's layers, with their arguments and ``state_dict``, on the graph kernels."""

from kernelwright.base.extras import require

require("a graph layer", "graphs", "torch_geometric")

from kernelwright.ops.gnn.layers.attending import GATv2Conv, TransformerConv  # noqa: E402
from kernelwright.ops.gnn.layers.reducing import GCNConv, SAGEConv  # noqa: E402

__all__ = ["GATv2Conv", "GCNConv", "SAGEConv", "TransformerConv"]
