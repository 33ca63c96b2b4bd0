"""Attention over structured logits, in plain JAX.

Shape suffixes: B batch, H heads, L length (Q for queries, K for keys), N the maximum length,
D the head size, F features, W the model's width.
"""
