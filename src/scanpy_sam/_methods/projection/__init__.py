"""Projection of query cells onto a fitted reference."""
