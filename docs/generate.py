"""`make docs`: writes the two reference pages, and pins any new public name."""

import json
from argparse import Action
from pathlib import Path

import msgspec
from msgspec import inspect as kinds

from docs import surface
from joulebook.core.settings import Tables

DOCS = Path(__file__).parent
PINNED = DOCS.parent / "tests/public_names.txt"

_MADE = "`make docs` writes this page from the code."
_PLAIN = {
    kinds.BoolType: "true or false",
    kinds.DateType: "date",
    kinds.DateTimeType: "date and time",
    kinds.TimeType: "time of day",
    kinds.DictType: "table",
    kinds.StructType: "table",
    kinds.StrType: "text",
    kinds.IntType: "whole number",
    kinds.FloatType: "number",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_NO_PRACTICAL_BOUND = 10**9
# The page that explains each top-level table, and the tables below it.
_TABLES_BY_PAGE = {
    "advice.md": ("rules",),
    "budgets.md": ("budgets", "statement"),
    "collector.md": ("collector", "sensors"),
    "fairshare.md": ("fairshare", "feedback"),
    "large-sites.md": ("clusters", "timeseries"),
    "mail.md": ("mail", "alerts"),
    "managers.md": ("manager", "managers"),
    "measuring.md": ("distribute",),
    "method.md": ("site", "carbon", "cost", "hardware"),
    "power.md": ("power", "limits", "admission"),
    "replay.md": ("replay", "scheduler", "policies"),
    "security.md": ("web",),
    "watcher.md": ("watcher", "store", "retention"),
}
_PAGE_OF = {table: page for page, tables in _TABLES_BY_PAGE.items() for table in tables}


def pages() -> dict[Path, str]:
    return {DOCS / "commands.md": commands_page(), DOCS / "settings.md": settings_page()}


def commands_page() -> str:
    lines = [
        "# Commands",
        "",
        "Every command takes `--config FILE` after its name. Results go to standard output, and progress and warnings",
        "to standard error. The exit status is 0 when the work is done, 1 when it failed, and 2 for wrong usage or",
        f"settings. `joulebook --version` prints the version. {_MADE}",
    ]
    for command in list(surface.commands())[1:]:
        lines += ["", f"## {command.words}", "", f"{command.summary[:1].upper()}{command.summary[1:]}."]
        if arguments := [action for action in command.arguments if action.dest != "config"]:
            lines += ["", "| Argument | |", "|---|---|"]
            lines += [_row(f"`{_usage(one)}`", (one.help or "") % vars(one)) for one in arguments]
    return "\n".join(lines) + "\n"


def settings_page() -> str:
    lines = [
        "# Settings",
        "",
        "A command reads `--config FILE` alone, else `$JOULEBOOK_CONFIG` alone, else `~/.config/joulebook/config.toml`",
        "[on top of](users.md#your-own-settings) `/etc/joulebook/config.toml`.",
        "No file is needed. Paths in a file are relative to it, and an unknown key is an",
        "error that names the nearest known one. A key that ends in `_s` is in seconds, and a share runs from 0 to 1.",
        "A key with no default is unset: what it would turn on is off, unless its meaning says what counts instead.",
        _MADE,
    ]
    first_with: dict[tuple[str, ...], str] = {}
    for table in sorted(surface.tables(), key=_place):
        page = _PAGE_OF[_top(table)]
        lines += ["", f"## `{table.header}`", "", f"{table.meaning} See [{page}]({page}).", ""]
        rows = tuple(_row(f"`{one.key}`", _kind(one.type), _default(one), one.meaning) for one in table.settings)
        if first_with.setdefault(rows, table.header) == table.header:
            lines += ["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows]
        else:
            lines.append(
                f"It has the keys of [`{first_with[rows]}`](#{first_with[rows].strip('[]').replace('.', '')})."
            )
    return "\n".join(lines) + "\n"


def _top(table: surface.Table) -> str:
    return table.header.strip("[]").partition(".")[0]


def _place(table: surface.Table) -> int:
    """The tables of plug-ins stand with the top-level table that they are below."""
    return Tables.__struct_fields__.index(_top(table))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _usage(action: Action) -> str:
    value = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest.upper())
    if action.nargs in ("*", "+", "..."):
        value += "..."
    if not action.option_strings:
        return f"[{value}]" if action.nargs in ("*", "?") else value
    return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")


def _kind(kind: kinds.Type) -> str:
    if isinstance(kind, kinds.UnionType):
        return ", or ".join(_kind(one) for one in kind.types if not isinstance(one, kinds.NoneType))
    if isinstance(kind, kinds.LiteralType):
        return ", ".join(f"`{json.dumps(value)}`" for value in kind.values)
    if isinstance(kind, kinds.CollectionType):
        return f"list: {_kind(kind.item_type)}"
    if isinstance(kind, kinds.NamedTupleType):
        return f"[{', '.join(field.name for field in kind.fields)}]"
    bounds = [(sign, getattr(kind, name, None)) for name, sign in _BOUNDS.items()]
    limits = [f"{sign} {bound:,.10g}" for sign, bound in bounds if bound is not None and bound != _NO_PRACTICAL_BOUND]
    return " ".join([_PLAIN[type(kind)], ", ".join(limits)]).strip()


def _default(setting: surface.Setting) -> str:
    if setting.required:
        return "required"
    if setting.default in (None, (), {}, ""):
        return ""
    value = setting.default
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return f"`{json.dumps(msgspec.to_builtins(value), ensure_ascii=False)}`"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    pinned = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{name}\n" for name in sorted(pinned | surface.public_names())))
