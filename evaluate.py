"""The same as `synth-flax evaluate`."""

from synth_flax.cli.inference import evaluate

if __name__ == "__main__":
    evaluate()
