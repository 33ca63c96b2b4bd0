"""Puts the parts together: from a config to a trained model, and from a saved one to its use."""
