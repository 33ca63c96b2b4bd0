"""The config of a run, its optimizer and state, the one step, and the loop."""
