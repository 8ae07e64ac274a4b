"""Utilities that the model, the benchmark and the commands share. This package has no model code."""
