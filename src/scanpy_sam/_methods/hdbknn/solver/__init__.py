"""Arrays in, frozen dataclasses out."""

from .density import fit_hdbknn

__all__ = ["fit_hdbknn"]
