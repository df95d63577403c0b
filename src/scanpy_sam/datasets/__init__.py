"""Seeded simulations with known truth, and the data of the two source studies."""

from .._exports import attach_exports

__getattr__, __dir__, __all__ = attach_exports(__name__, __file__)
