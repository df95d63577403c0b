"""Selecting the implementation of a primitive: on the host, or on the device of the current call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Implementations = Mapping[Callable[..., Any], Callable[..., Any]]

# Pool threads start with an empty context, so the small tasks that are mapped over them stay on the host.
_implementations: ContextVar[Implementations | None] = ContextVar("implementations", default=None)


def device_primitive(function: F) -> F:
    """Mark a function that has a second implementation, with the same signature, in an ``accelerator`` module."""

    @wraps(function)
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        implementations = _implementations.get()
        return (function if implementations is None else implementations[dispatch_call])(*args, **kwargs)

    return cast(F, dispatch_call)


@contextmanager
def use_implementations(implementations: Implementations) -> Iterator[None]:
    """Replace each :func:`device_primitive` by its entry in ``implementations``."""
    token = _implementations.set(implementations)
    try:
        yield
    finally:
        _implementations.reset(token)


def has_device() -> bool:
    """Whether the current call runs on a device."""
    return _implementations.get() is not None
