"""Finds plug-ins, built-in or a site's own, through entry points."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from joulebook.core.errors import JoulebookError, SettingsError


def plugin_names(kind: str) -> list[str]:
    """The names registered in the entry-point group `joulebook.KIND`, none of them imported."""
    return sorted(_registered(kind))


def load_plugin(kind: str, name: str) -> Any:
    """The class behind one name."""
    check_plugin_names(kind, [name])
    try:
        return _registered(kind)[name].load()
    except Exception as error:  # A site's plug-in can fail in any way.
        raise JoulebookError(f"the plug-in {name} of joulebook.{kind} cannot be loaded: {error!r}") from error


def check_plugin_names(kind: str, names: Iterable[str]) -> None:
    """Refuses a name from the settings that no plug-in has."""
    known = plugin_names(kind)
    for name in names:
        if name not in known:
            from difflib import get_close_matches  # A collector with the right settings is spared its memory.

            nearest = get_close_matches(name, known, n=1, cutoff=0.5)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"They are: {', '.join(known)}."
            raise SettingsError(f"{name!r} is not one of the installed {kind}. {hint}")


@cache
def _registered(kind: str) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"joulebook.{kind}")}
