"""Batch integration in an embedding: arrays in, corrections out."""

from .integrate import align_to_reference, integrate_batches

__all__ = ["align_to_reference", "integrate_batches"]
