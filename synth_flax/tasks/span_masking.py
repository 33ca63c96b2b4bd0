from synth_flax.tasks.masking import SENTINELS

__all__ = ["SENTINELS"]
