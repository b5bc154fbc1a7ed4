"""Reads from the code what users may rely on: commands, settings, routes, plug-ins and Python names."""

import inspect
import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
from fastapi.routing import iter_route_contexts
from msgspec import inspect as kinds

import joulebook
from joulebook.analyzer.advice.judging import General
from joulebook.cli.main import COMMANDS, build_parser
from joulebook.core.plugins import load_plugin, plugin_names
from joulebook.core.settings import Settings, Tables
from joulebook.core.settings.feedback import Forced
from joulebook.web.server import create_api

# For each kind of plug-in: the table that its settings are in, and the modules that say what it is.
PLUGINS = {
    "carbon_providers": (None, ["watcher.carbon.protocol"]),
    "fairshare_policies": ("fairshare.policies", ["budget.policies.protocol"]),
    "managers": ("managers", ["managers.protocol", "managers.levers"]),
    "policies": ("policies", ["scheduler.policies.protocol"]),
    "rules": ("rules", ["analyzer.rules.protocol"]),
    "sensors": ("sensors", ["collector.sensors.protocol"]),
}
_SETTINGS_MEMBERS = ("path", "zone")


class Command(NamedTuple):
    words: str
    summary: str
    parser: ArgumentParser
    arguments: list[Action]


class Setting(NamedTuple):
    key: str
    type: kinds.Type
    required: bool
    default: Any
    meaning: str


class Table(NamedTuple):
    header: str  # as in `[site]` or `[[hardware]]`
    meaning: str
    settings: list[Setting]


def commands(parser: ArgumentParser | None = None, words: str = "joulebook", summary: str = "") -> Iterator[Command]:
    parser = parser or build_parser(COMMANDS)
    shown = [action for action in parser._actions if action.help != SUPPRESS and action.dest != "help"]
    yield Command(words, summary, parser, [action for action in shown if not isinstance(action.choices, dict)])
    for action in shown:
        if isinstance(action.choices, dict):
            summaries = {choice.dest: choice.help for choice in action._choices_actions}
            for name, below in action.choices.items():
                yield from commands(below, f"{words} {name}", summaries.get(name, ""))


def tables() -> Iterator[Table]:
    yield from tables_of(kinds.type_info(Tables))
    named: dict[str, Any] = {"fairshare.partitions.NAME": Forced, "rules": General}
    for group, (table, _) in PLUGINS.items():
        named |= {f"{table}.{name}": _options(load_plugin(group, name)) for name in plugin_names(group) if table}
    for name, record in named.items():
        if record is not None:
            yield from tables_of(kinds.type_info(record), name)


def public_names() -> set[str]:
    names = {f"python joulebook.{name}" for name in [*joulebook._PUBLIC, "__version__"]}
    for name in joulebook._PUBLIC:
        names.update(_python_names(f"joulebook.{name}", getattr(joulebook, name)))
    for command in commands():
        names.add(f"command {command.words}")
        for action in command.arguments:
            for flag in action.option_strings or [action.metavar or action.dest]:
                names.add(f"command {command.words} {flag}")
                names.update(f"command {command.words} {flag} {choice}" for choice in action.choices or ())
    names.update(f"setting {table.header} {setting.key}" for table in tables() for setting in table.settings)
    names.update(f"setting [rules.NAME] {key}" for key in ("enabled", "partitions"))
    names.update(f"plug-in {group} {name}" for group in PLUGINS for name in plugin_names(group))
    for path, value in plugin_interface().items():
        names.update(_python_names(path, value))
    api = create_api()
    for route in iter_route_contexts(api.routes):
        names.update(f"route {method} {route.path}" for method in route.methods - {"HEAD"})
    for path, operations in api.openapi()["paths"].items():
        for method, operation in operations.items():
            queries = [one["name"] for one in operation.get("parameters", ()) if one["in"] == "query"]
            names.update(f"route {method.upper()} {path} ?{name}" for name in queries)
    return names


def plugin_interface() -> dict[str, Any]:
    """What a plug-in may import, by its dotted name."""
    found = {}
    for path in ("plugins", *(path for _, modules in PLUGINS.values() for path in modules)):
        module = import_module(f"joulebook.{path}")
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in vars(module) if path == "plugins" else {*own, *getattr(module, "__all__", ())}:
            if not name.startswith("_"):
                found[f"{module.__name__}.{name}"] = getattr(module, name)
    return found


def types_named_by(value: Any) -> Iterator[type]:
    """The project's classes in the annotations of a function, or of a class and its public members."""
    members = [member for _, member in _members(value)] if inspect.isclass(value) else []
    annotated = [getattr(member, "fget", member) for member in members]
    annotated = [one for one in (value, *annotated) if inspect.isfunction(one) or inspect.isclass(one)]
    hints = [hint for one in annotated if not _is_table(one) for hint in get_type_hints(one).values()]
    while hints:
        hint = hints.pop()
        hints += hint if isinstance(hint, list) else get_args(hint)
        if inspect.isclass(hint) and hint.__module__.startswith("joulebook.") and not _is_table(hint):
            yield hint


def _is_table(value: Any) -> bool:
    """Its fields are pinned as settings."""
    return inspect.isclass(value) and value.__module__.startswith("joulebook.core.settings")


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name in _SETTINGS_MEMBERS if kind is Settings else {*vars(kind), *inspect.get_annotations(kind)}:
        member = vars(kind).get(name)
        is_public = not name.startswith("_") or name == "__init__"
        if is_public and getattr(member, "__module__", None) != "typing":  # what Protocol adds
            yield name, None if inspect.isclass(member) else member


def _python_names(path: str, value: Any) -> Iterator[str]:
    yield f"python {path}"
    if inspect.isfunction(value):
        names = inspect.signature(value).parameters
        yield from (f"python {path}({name})" for name in names if name not in ("self", "args", "kwargs"))
    elif inspect.isclass(value):
        for name, member in _members(value):
            yield from _python_names(f"{path}.{name}", member)


def _options(plugin: type) -> type | None:
    """A rule or a policy is its own table. A sensor or a manager has a record `Options` beside it."""
    if issubclass(plugin, msgspec.Struct):
        return plugin
    modules = [sys.modules[plugin.__module__]]
    if plugin.__module__.endswith(".manager"):
        package = sys.modules[plugin.__module__.rpartition(".")[0]]
        modules += [import_module(f"{package.__name__}.{one.name}") for one in iter_modules(package.__path__)]
    reading = (module for module in modules if hasattr(module, "read_table"))
    return next((module.Options for module in reading if hasattr(module, "Options")), None)


def tables_of(
    record: kinds.StructType, name: str = "", is_array: bool = False, holder: Setting | None = None
) -> Iterator[Table]:
    """A record's table and those below it. The default and comment of `holder`, its field, come first."""
    settings, below = [], []
    for field in record.fields:
        default = None if field.default is msgspec.NODEFAULT else field.default
        if holder and isinstance(holder.default, record.cls):
            default = getattr(holder.default, field.name)
        setting = Setting(field.encode_name, field.type, field.required, default, _comment_on(record.cls, field.name))
        choices = field.type.types if isinstance(field.type, kinds.UnionType) else (field.type,)
        inners = [getattr(choice, "item_type", choice) for choice in choices]
        if any(not isinstance(inner, _NO_VALUES) for inner in inners):
            settings.append(setting)
            setting = setting._replace(meaning="")
        for choice, inner in zip(choices, inners):
            if isinstance(inner, kinds.StructType):
                below += tables_of(inner, f"{name}.{setting.key}".lstrip("."), inner is not choice, setting)
    if settings and name:
        meaning = (holder and holder.meaning) or " ".join((record.cls.__doc__ or "").split())
        yield Table(f"[[{name}]]" if is_array else f"[{name}]", meaning, settings)
    yield from below


def _comment_on(record: type, field: str) -> str:
    """What stands at the end of the field's line, or else on the lines above it."""
    owner = next(one for one in record.__mro__ if field in inspect.get_annotations(one))
    above, beside = re.search(rf"^((?: +# .*\n)*) +{field}: .*?(?:  # (.*))?$", _source(owner), re.MULTILINE).groups()
    return beside or " ".join(line.strip().removeprefix("# ") for line in above.splitlines())


_source = cache(inspect.getsource)
_NO_VALUES = (kinds.StructType, kinds.NoneType)
