"""Runs on disk, through Orbax. Nothing here knows a model."""
