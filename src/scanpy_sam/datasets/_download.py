"""Downloading and caching the source studies' files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pooch

CACHE_VARIABLE = "SCANPY_SAM_CACHE"


@dataclass(frozen=True)
class RemoteFile:
    """A file at a pinned address, with its SHA-256 digest."""

    url: str
    sha256: str


def fetch_file(file: RemoteFile, cache_directory: str | Path | None) -> Path:
    """Return the cached copy of ``file``, which is downloaded if it is absent or has another digest."""
    name = file.url.rpartition("/")[2]
    cache = pooch.create(
        path=pooch.os_cache("scanpy_sam") if cache_directory is None else cache_directory,
        base_url="",
        registry={name: f"sha256:{file.sha256}"},
        urls={name: file.url},
        env=CACHE_VARIABLE if cache_directory is None else None,
    )
    try:
        return Path(cache.fetch(name))
    except OSError as error:  # includes the exceptions of requests
        raise OSError(
            f"Cannot download {file.url} to {cache.abspath}: {error}. "
            "Copy the file into that directory, or pass another cache_directory."
        ) from error
