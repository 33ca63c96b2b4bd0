"""Reads YAML files and `key=value` overrides into frozen dataclasses."""
