"""Any diffusers text-to-image pipeline as an image source. `source.py` is the entry point."""
