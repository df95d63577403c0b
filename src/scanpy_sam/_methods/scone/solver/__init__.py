"""Trying, scoring and ranking normalisation procedures (Cole et al. 2019)."""
