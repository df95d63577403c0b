"""Sphinx settings. The build executes the tutorials and the gallery, and needs no network."""

import os
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "extensions"))

project = "scanpy_sam"
author = "the scanpy_sam developers"
copyright = author
release = installed_version("scanpy-sam")

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
    "sphinx_copybutton",
    "benchmark_fragments",
    "cached_datasets",
    "completeness",
    "literal_choices",
]
exclude_patterns = ["_build", "**/.ipynb_checkpoints", "benchmarks/*.md"]
templates_path = ["_templates"]
default_role = "literal"

autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True
napoleon_google_docstring = False
# Our Returns sections are prose and lists of slots, which Napoleon would otherwise read as types.
napoleon_custom_sections = ["Returns"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

nb_execution_mode = "cache"
nb_execution_in_temp = True
nb_execution_timeout = 600
nb_execution_show_tb = True
nb_merge_streams = True
# Kernels inherit the environment. They need their own inline backend to show figures, and no progress bars.
os.environ.pop("MPLBACKEND", None)
os.environ["TQDM_DISABLE"] = "1"

html_theme = "sphinx_book_theme"
html_title = project
html_theme_options = {"navbar_persistent": [], "show_toc_level": 2}
html_static_path = ["_static"]
html_css_files = ["custom.css"]
copybutton_prompt_text = r">>> |\.\.\. "
copybutton_prompt_is_regexp = True
