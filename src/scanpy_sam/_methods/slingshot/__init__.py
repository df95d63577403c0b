"""Lineages and pseudotime."""
