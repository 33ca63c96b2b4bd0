"""The same as `synth-flax train`."""

from synth_flax.cli.training import train

if __name__ == "__main__":
    train()
