"""Conversion of a released Aurora into a training run, verified against the release's code."""
