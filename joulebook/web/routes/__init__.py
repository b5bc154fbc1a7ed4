"""Each module here has a `router`, which the app finds by itself."""

from importlib import import_module
from pkgutil import iter_modules

from fastapi import APIRouter

from joulebook.web.pages import page_modules


def all_routers() -> list[APIRouter]:
    """With the pages' routers."""
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return [module.router for module in modules + page_modules() if "router" in vars(module)]
