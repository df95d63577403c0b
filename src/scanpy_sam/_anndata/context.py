"""The public call that is running: its arguments, and the inputs that it has read."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .validation import logger

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class Call:
    """``arguments`` includes the defaults; ``explicit`` names those that the user passed."""

    function: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    explicit: frozenset[str] = frozenset()
    seed: str = ""
    #: (``id`` of the object, slot, key)
    inputs: set[tuple[int, str, str]] = field(default_factory=set)
    messages: set[str] = field(default_factory=set)


CURRENT_CALL: ContextVar[Call | None] = ContextVar("call", default=None)


def get_call() -> Call:
    """The innermost public call; outside any, an empty one."""
    return CURRENT_CALL.get() or Call()


def is_explicit(argument: str) -> bool:
    """Whether the user passed ``argument``, even with its default value."""
    return argument in get_call().explicit


def log_once(message: str, level: int = logging.WARNING) -> None:
    """Log ``message``, unless this call already has."""
    if message not in (messages := get_call().messages):
        messages.add(message)
        logger.log(level, "%s", message)


def register_input(adata: AnnData, slot: str, key: str) -> None:
    """Note that the call has read ``adata.<slot>[key]``, which it then must not replace."""
    get_call().inputs.add((id(adata), slot, key))
