"""Finds the patterns of several anchors in a graph. Ordinary regions are cut from what is left."""

import itertools

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.attention import match_attention
from kernelwright.compiler.patterns.chain import match_chain
from kernelwright.compiler.patterns.feedforward import match_feedforward
from kernelwright.compiler.patterns.gated import match_gated
from kernelwright.compiler.patterns.loss import match_loss
from kernelwright.compiler.patterns.recurrent import match_recurrence
from kernelwright.compiler.patterns.siblings import match_siblings

# Each is given a node that its pattern could start from. It returns None, or raises Unsupported,
# if the pattern is not there.
_MATCHERS = (
    match_recurrence,
    match_attention,
    match_gated,
    match_loss,
    match_chain,
    match_feedforward,
    match_siblings,
)


def find_patterns(aten: AtenGraph, settings: Settings) -> list[Site]:
    sites: list[Site] = []
    claimed: set[Node] = set()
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
