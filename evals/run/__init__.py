"""Running an evaluation. `pipeline.py` is the entry point."""
