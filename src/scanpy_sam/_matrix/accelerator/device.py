"""A PyTorch device, with its memory budget and transfers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

#: The temporaries of a pass take at most this many bytes for each entry of a tile.
_BYTES_PER_TILE_ENTRY = 128
#: Large enough to hide kernel launches on a GPU, and small enough for the cache of a CPU.
_CUDA_TILE_ENTRIES, _HOST_TILE_ENTRIES = 2**26, 2**20


@dataclass(frozen=True)
class Device:
    """A tile has about ``tile_entries`` entries. A matrix of at most ``cache_bytes`` stays on the device."""

    name: torch.device
    tile_entries: int
    cache_bytes: int

    @classmethod
    def from_name(cls, name: Any) -> Device:
        """Check that the device exists and computes in double precision, and divide its free memory."""
        try:
            device = torch.device(name)
            torch.ones(1, dtype=torch.float64, device=device).item()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # the type depends on the back end
            raise ValueError(
                f"device={name!r} is not available to PyTorch {torch.__version__}: {str(error).splitlines()[0]} "
                "Name another device, or leave device out to run on the host."
            ) from error
        if device.type != "cuda":
            return cls(device, _HOST_TILE_ENTRIES, 0)
        free, total = torch.cuda.mem_get_info(device)
        fraction = torch.cuda.get_per_process_memory_fraction(device.index)
        limit = min(free + torch.cuda.memory_reserved(device), total * fraction)
        available = int(limit) - torch.cuda.memory_allocated(device)
        tile_entries = min(_CUDA_TILE_ENTRIES, available // 4 // _BYTES_PER_TILE_ENTRY)
        return cls(device, max(tile_entries, 2**16), available // 2)

    @property
    def dense_entries(self) -> int:
        """The size of a dense float32 temporary."""
        return 8 * self.tile_entries

    def upload_array(self, array: np.ndarray, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy of ``array`` on the device."""
        return torch.tensor(np.ascontiguousarray(array), device=self.name).to(dtype=dtype)


def download_array(tensor: torch.Tensor) -> np.ndarray:
    """``tensor`` on the host."""
    return tensor.cpu().numpy()
