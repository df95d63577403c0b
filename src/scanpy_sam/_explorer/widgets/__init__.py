"""The explorer's controls. They hold no results: each one calls the session, and then shows its state."""

from .explorer import Explorer

__all__ = ["Explorer"]
