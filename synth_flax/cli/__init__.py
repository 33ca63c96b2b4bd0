"""The `synth-flax` command. Each subcommand imports its work late, so that help is quick."""
