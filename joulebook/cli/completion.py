"""`joulebook completion`: a script that completes commands and flags in a shell."""

from argparse import ArgumentParser, Namespace

import shtab

from joulebook.cli.main import COMMANDS, build_parser
from joulebook.core.settings import Settings

_BY_METAVAR = {"FILE": shtab.FILE, "PATH_OR_URL": shtab.FILE, "SCRIPT": shtab.FILE, "TRACE": shtab.FILE}
_BY_METAVAR |= {"FILE.csv": shtab.FILE, "DIR": shtab.DIRECTORY}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS, help="the shell to write the script for")
    parser.epilog = "For bash: joulebook completion bash > ~/.local/share/bash-completion/completions/joulebook"


def run(arguments: Namespace, settings: Settings) -> None:
    parser = build_parser(COMMANDS)
    _mark_paths(parser)
    print(shtab.complete(parser, shell=arguments.shell))


def _mark_paths(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
        elif action.metavar in _BY_METAVAR:
            vars(action)["complete"] = _BY_METAVAR[str(action.metavar)]
