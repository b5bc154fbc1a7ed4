"""Commands that take an action after their name, such as `budget set`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable

from joulebook.cli.stored import add_database_argument, add_watcher_arguments
from joulebook.core.settings import Settings


class Actions:
    """The flags that say where the data is may stand before the action or after it."""

    def __init__(self, parser: ArgumentParser, *, with_watcher: bool) -> None:
        self._with_watcher = with_watcher
        self._add_places(parser)
        self._actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(self, name: str, summary: str, act: Callable[[Namespace, Settings], None]) -> ArgumentParser:
        # A default here would overwrite what stood before the action.
        places = ArgumentParser(add_help=False, argument_default=SUPPRESS)
        places.add_argument("--config", metavar="FILE", help="the settings file")
        self._add_places(places)
        action = self._actions.add_parser(name, help=summary, description=summary, allow_abbrev=False, parents=[places])
        action.set_defaults(act=act)
        return action

    def _add_places(self, parser: ArgumentParser) -> None:
        add_database_argument(parser)
        if self._with_watcher:
            add_watcher_arguments(parser)
