"""The state, optimizer, loss, step and loop of training. Nothing here knows files or YAML."""
