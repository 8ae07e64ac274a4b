"""Seeded simulations of the statistics, on real scores of several images per prompt."""
