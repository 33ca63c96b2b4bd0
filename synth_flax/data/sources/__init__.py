"""Readers that stream records from files and TFDS. `resolve.open_source` picks one."""
