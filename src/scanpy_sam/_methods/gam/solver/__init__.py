"""Penalised splines of expression on pseudotime, for many genes at once, and tests on them."""
