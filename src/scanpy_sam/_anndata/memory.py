"""The memory that this process may still allocate."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
#: By controller, which is unnamed in cgroup v2: the limit's file, the usage's, and the prefix in ``memory.stat``.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_memory() -> int:
    """The bytes that the machine, the control groups of a container or job, and ``RLIMIT_AS`` all leave."""
    limits = [int(psutil.virtual_memory().available), *_iterate_cgroup_headroom()]
    with suppress(ImportError):  # Windows
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - psutil.Process().memory_info().vms)
    return max(min(limits), 0)


def _iterate_cgroup_headroom() -> Iterator[int]:
    """What is left of the limit of this process's group, and of each ancestor: Slurm limits the job, not the task."""
    try:
        memberships = [line.split(":", 2) for line in _CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            group = Path(path.lstrip("/"))
            for directory in (_CGROUP_ROOT / controller / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such group here, or the limit is "max"
                    yield _read_headroom(directory, *_CGROUP_FILES[controller])


def _read_headroom(directory: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    headroom = int((directory / limit_file).read_text())
    with suppress(OSError):
        headroom -= int((directory / usage_file).read_text())
        statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        # The usage includes cached files, which the kernel drops on demand.
        headroom += sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return headroom
