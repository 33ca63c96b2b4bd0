"""Meshes, hosts, and the two ways to spread a step over them. Nothing here knows a model."""
