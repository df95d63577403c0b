"""Keeps pytest from importing the widgets in its search for doctests, unless the ``explore`` extra is installed."""

from . import list_missing_packages

collect_ignore = ["__init__.py", "widgets"] if list_missing_packages() else []
