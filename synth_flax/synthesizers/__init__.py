"""The ways to make attention logits: one file a variant, their mixture, and the registry."""
