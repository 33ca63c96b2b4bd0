"""Timing under jit, and compiling for pods that are not there."""
