"""Comparisons of conditions, with samples as the replicates."""
