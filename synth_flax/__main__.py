from synth_flax.cli.main import main

main(prog_name="synth-flax")
