"""Reads [rules] and builds the rules that are enabled."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, defstruct, structs

from joulebook.analyzer.rules.protocol import Rule, Traits
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.plugins import load_plugin, plugin_names
from joulebook.core.results import EASIEST_FIRST
from joulebook.core.settings import Settings
from joulebook.core.settings.tables import NonNegative, PositiveInt, read_table

_GRAVEST_FIRST = ("error", "warning", "hint")
_NO_TRAITS = Traits()


class Enough(Struct, frozen=True):
    """How many runs it takes to advise on a family of jobs."""

    # The runs that must agree before a cut gets its usual headroom, before a time limit is cut, and before a problem is
    # called fixed.
    runs: PositiveInt = 3
    # The completed runs that it takes to cut a time limit where they are shorter than `min_elapsed_s`, because a few
    # short runs are often trials.
    short_runs: PositiveInt = 10
    # A family with too few runs takes its time limit from this many of its user's completed runs with the same account,
    # script, partition and request. They may be other work, so it takes many.
    similar_runs: PositiveInt = 30


class General(Struct, frozen=True):
    """What holds for all rules. Each rule's own table also takes `enabled = false`, and any of its keys can be set for
    one partition under `[rules.NAME.partitions.PARTITION]`.
    """

    min_elapsed_s: NonNegative = 600  # A shorter run gets no finding. An array, or failures in a row, count together.
    families: Enough = Enough()


class Rulebook(Struct, frozen=True):
    min_elapsed_s: float
    rules: Mapping[str, Rule]  # by name: the easiest to fix first, and of those the gravest
    partitions: Mapping[str, Mapping[str, Rule]] = {}  # the same, for each partition with thresholds of its own
    enough: Enough = Enough()

    def rules_in(self, partition: str | None) -> Mapping[str, Rule]:
        return self.partitions.get(partition or "", self.rules)


def load_rulebook(settings: Settings) -> Rulebook:
    """Raises SettingsError for an unknown rule, key or value."""
    kinds = {name: _switchable(name) for name in plugin_names("rules")}
    general = dict(settings.rules)
    own: dict[str, dict[str, Rule]] = {}
    for name, table in settings.rules.items():
        if name in kinds and isinstance(table, dict) and "partitions" in table:
            general[name] = {key: value for key, value in table.items() if key != "partitions"}
    min_elapsed_s, enough, rules = _read_rules(general, kinds)
    for name, table in settings.rules.items():
        if general[name] is not table:
            for partition, changes in _partition_tables(name, table["partitions"]).items():
                rule: Any = read_table(general[name] | changes, kinds[name], f"rules.{name}.partitions.{partition}")
                own.setdefault(partition, {})[name] = rule
    partitions = {partition: _in_order(rules | changed) for partition, changed in own.items()}
    return Rulebook(min_elapsed_s, _in_order(rules), partitions, enough)


def _read_rules(raw: Mapping[str, Any], kinds: Mapping[str, type[Struct]]) -> tuple[float, Enough, dict[str, Rule]]:
    names = {f"rule_{index}": name for index, name in enumerate(kinds)}
    fields = [(attribute, kinds[name], kinds[name]()) for attribute, name in names.items()]
    tables: Any = read_table(raw, defstruct("Rules", fields, bases=(General,), rename=names), "rules")
    return (
        tables.min_elapsed_s,
        tables.families,
        {name: getattr(tables, attribute) for attribute, name in names.items()},
    )


def _partition_tables(name: str, raw: object) -> dict[str, dict[str, Any]]:
    if not isinstance(raw, dict) or not all(isinstance(table, dict) for table in raw.values()):
        raise SettingsError(f"rules.{name}.partitions: give each partition a table, as [rules.{name}.partitions.main]")
    return raw


def _in_order(rules: Mapping[str, Any]) -> dict[str, Rule]:
    def place(name: str) -> tuple[int, int]:
        return EASIEST_FIRST.index(rules[name].explanation.effort), _GRAVEST_FIRST.index(rules[name].severity)

    return {name: rules[name] for name in sorted(rules, key=place) if rules[name].enabled}


def _switchable(name: str) -> type[Struct]:
    """The rule's class with the key `enabled` added, so that no rule has to look after it."""
    rule = load_plugin("rules", name)
    if not (isinstance(rule, type) and issubclass(rule, Struct) and getattr(rule, "severity", "") in _GRAVEST_FIRST):
        raise JoulebookError(f"the rule {name} must be a msgspec Struct whose severity is error, warning or hint")
    if getattr(getattr(rule, "explanation", None), "effort", None) not in EASIEST_FIRST:
        raise JoulebookError(f"the rule {name} must have an Explanation whose effort is request, script or program")
    if required := [field.name for field in structs.fields(rule) if field.required]:
        raise JoulebookError(f"the rule {name} must give {required[0]} a default, since it runs without any settings")
    return defstruct(rule.__name__, [("enabled", bool, True)], bases=(rule,), kw_only=True, frozen=True)


def traits_of(rule: Rule | None) -> Traits:
    return getattr(rule, "traits", _NO_TRAITS)
