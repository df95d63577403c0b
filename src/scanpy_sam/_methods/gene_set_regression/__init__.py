"""Regression of the components that a gene set defines."""
