"""Updating the result sections and the Hub metadata of a model card."""
