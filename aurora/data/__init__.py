"""Training data: shards of latents and captions."""
