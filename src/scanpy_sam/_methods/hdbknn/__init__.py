"""Density clustering with nearest-neighbour assignment."""
