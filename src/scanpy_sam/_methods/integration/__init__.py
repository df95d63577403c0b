"""Batch integration in an embedding."""
