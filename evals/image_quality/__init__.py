"""Distances between the distributions of generated and real images."""
