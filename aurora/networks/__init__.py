"""The networks: layers, tokenizer, text encoders, the denoiser, the other backbones, and codecs."""
