"""Warn of a public function that the API page lacks, and of a plot that the gallery does not call."""

import re
from pathlib import Path

from sphinx.util import logging

import scanpy_sam

logger = logging.getLogger(__name__)


def check_completeness(app, env):
    documented = env.get_domain("py").objects
    for module in scanpy_sam.__all__:
        for name in getattr(scanpy_sam, module).__all__:
            if f"scanpy_sam.{module}.{name}" not in documented:
                logger.warning("%s.%s is missing from the API page", module, name, location="api")

    gallery = Path(env.doc2path("gallery")).read_text(encoding="utf-8")
    for name in set(scanpy_sam.pl.__all__) - set(re.findall(r"^sam\.pl\.(\w+)\(", gallery, re.MULTILINE)):
        logger.warning("pl.%s is missing from the gallery", name, location="gallery")


def setup(app):
    app.connect("env-check-consistency", check_completeness)
    return {"parallel_read_safe": True}
