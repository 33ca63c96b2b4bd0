"""Sources, tokenizers, the token cache and batching. Nothing here knows a model or a task."""
