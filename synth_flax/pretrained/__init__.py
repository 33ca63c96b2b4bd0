"""Finds a model by its name, and reads and writes the folders of `transformers`."""
