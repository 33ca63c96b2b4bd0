"""A task is its examples, its objective and its metrics."""
