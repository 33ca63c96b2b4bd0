"""Running a trained network: losses, labels and generated text, on any mesh."""
