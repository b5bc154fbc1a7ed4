"""Imports the whole package, for the process that commands are forked from."""

import gc
from importlib import import_module
from pkgutil import walk_packages

import joulebook

for module in walk_packages(joulebook.__path__, "joulebook."):
    if not module.name.endswith((".__main__", ".env")):  # These are scripts; the second is Alembic's.
        import_module(module.name)
gc.freeze()  # A collection in a fork would copy every page.
