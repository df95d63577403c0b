"""The ``device`` argument."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._dispatch import use_implementations


@contextmanager
def use_device(device: Any) -> Iterator[None]:
    """Run the primitives on a PyTorch ``device``; with ``None``, on the host without PyTorch."""
    if device is None:
        yield
        return
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            f"device={device!r} needs PyTorch, which cannot be imported ({error}). In your clone of scanpy_sam, run "
            '`pip install ".[gpu]"`; or leave device out to run on the host.'
        ) from error
    from .._matrix.accelerator.device import Device
    from .._matrix.accelerator.passes import bind_passes
    from .._numerics.neighbors.accelerator import bind_searches

    try:
        target = Device.from_name(device)
        with use_implementations({**bind_passes(target), **bind_searches(target)}):
            yield
    except torch.OutOfMemoryError as error:
        message = (
            f"device={device!r} has too little free memory for this call. Free some of it, name another device, or "
            f"leave device out to run on the host. PyTorch reports: {str(error).partition('. GPU')[0]}"
        )
        # The frames of the traceback would keep their tensors allocated for as long as a notebook keeps the error.
        raise MemoryError(message) from error.with_traceback(None)
