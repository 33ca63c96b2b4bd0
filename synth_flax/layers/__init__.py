"""Linen layers: self-attention, and the blocks and stacks built from it."""
