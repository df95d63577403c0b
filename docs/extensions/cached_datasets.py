"""Execute the tutorials on published data only if their files are cached, so that the build never downloads."""

import os
import re
from pathlib import Path

import pooch
from sphinx.util import logging

from scanpy_sam.datasets._download import CACHE_VARIABLE
from scanpy_sam.datasets._studies import FILES

logger = logging.getLogger(__name__)
ROOT = Path(__file__).resolve().parents[2]
DOWNLOAD_CALL = re.compile(r"datasets\.(olfactory|schistosome)\(")


def has_all_files(directory):
    """Compare digests too, because pooch downloads a file again if its digest differs."""
    digests = {Path(directory, file.url.rpartition("/")[2]): file.sha256 for file in FILES.values()}
    return all(path.is_file() and pooch.file_hash(path) == digest for path, digest in digests.items())


def configure_execution(app, config):
    candidates = [os.environ.get(CACHE_VARIABLE), pooch.os_cache("scanpy_sam"), ROOT.parent / "shared/data/source"]
    for directory in candidates:
        if directory and has_all_files(directory):
            os.environ[CACHE_VARIABLE] = str(Path(directory).resolve())  # kernels run in a temporary directory
            return
    names = [path.name for path in ROOT.glob("tutorials/*.ipynb") if DOWNLOAD_CALL.search(path.read_text("utf-8"))]
    config.nb_execution_excludepatterns = [*config.nb_execution_excludepatterns, *names]
    logger.info("Not executing %s: the data files are not in $%s.", ", ".join(sorted(names)), CACHE_VARIABLE)


def setup(app):
    app.connect("config-inited", configure_execution)
    return {"parallel_read_safe": True}
