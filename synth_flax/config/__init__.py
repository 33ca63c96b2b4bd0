"""Reads YAML files and overrides into the typed config of a run."""
