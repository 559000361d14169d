"""Attention's Triton kernels.

Tensors are ``[batch, head, token, channel]``, each with a tuple of strides. A *group* is the query
heads that share a key head. A *row* is one token of one group of one sample, in that order from
the fastest. Whatever multiplies a stride has 64 bits.
"""
