"""Finds a graph's patterns: those of several anchors before ordinary regions, and streams after."""

import itertools
from collections.abc import Collection

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.builder import operation, tensor_of
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.attention import match_attention
from kernelwright.compiler.patterns.chain import match_chain
from kernelwright.compiler.patterns.decoding import match_decoding
from kernelwright.compiler.patterns.feedforward import match_feedforward
from kernelwright.compiler.patterns.gated import match_gated
from kernelwright.compiler.patterns.long_rows import match_long_rows
from kernelwright.compiler.patterns.loss import match_loss
from kernelwright.compiler.patterns.pool import match_pool
from kernelwright.compiler.patterns.recurrent import match_recurrence
from kernelwright.compiler.patterns.scan import match_scan
from kernelwright.compiler.patterns.siblings import match_siblings
from kernelwright.compiler.patterns.stream import Stream
from kernelwright.compiler.patterns.strided_rows import match_strided_rows

# Each is given a node that its pattern could start from. It returns None, or raises Unsupported,
# if the pattern is not there.
_MATCHERS = (
    match_recurrence,
    match_attention,
    match_decoding,
    match_gated,
    match_loss,
    match_chain,
    match_feedforward,
    match_siblings,
)
_STREAM_MATCHERS = (match_scan, match_long_rows, match_strided_rows, match_pool)
# A smaller tensor mostly stays in L2, and gains more from Inductor's fusion with its neighbours.
LEAST_STREAM_BYTES = 2**26


def find_patterns(aten: AtenGraph, settings: Settings, others: Collection[Site] = ()) -> list[Site]:
    sites: list[Site] = []
    claimed = {node for site in others for node in site.nodes}
    for match in _MATCHERS:
        for node in aten.graph.nodes:
            try:
                site = None if node in claimed else match(node, settings)
            except Unsupported:
                continue
            if site and claimed.isdisjoint(site.nodes):
                sites.append(site)
                claimed.update(site.nodes)
                if match is match_siblings:
                    # A site runs in its last node's place, which no user of a result may precede.
                    for earlier, later in itertools.pairwise(site.nodes):
                        earlier.append(later)
    return sites


def find_streams(
    aten: AtenGraph,
    others: Collection[Site] = (),
    constant: Collection[Node] = (),
    any_size: bool = False,
) -> list[Site]:
    """The patterns without a product, among the nodes that the other sites have left."""
    sites: list[Site] = []
    claimed = {*constant, *(node for site in others for node in site.nodes)}
    # A site that computes an operand again reads a node that it is no user of.
    read = {node for site in others for node in site.inputs}
    least = 0 if any_size else LEAST_STREAM_BYTES
    for match, node in itertools.product(_STREAM_MATCHERS, aten.graph.nodes):
        if node in claimed or not operation(node) or not node.all_input_nodes:
            continue
        try:
            is_large = tensor_of(node.all_input_nodes[0]).nbytes >= least
            site = match(node, claimed) if is_large else None
        except Unsupported:
            continue
        if not site or not read.isdisjoint(site.nodes[:-1]):
            continue
        if any_size or (isinstance(site.region, Stream) and site.region.is_worthwhile):
            sites.append(site)
            claimed.update(site.nodes)
    return sites
