"""The manual says what the product does. tests/test_guides.py runs the commands that need a cluster."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from docs import generate, surface
from joulebook.analyzer.advice.judging import load_rulebook
from joulebook.cli.main import COMMANDS, build_parser
from joulebook.core.plugins import load_plugin, plugin_names
from joulebook.core.settings import settings_from
from joulebook.core.settings.tables import read_table
from tests.support import manual
from tests.support.manual import DOCS, PAGES, README
from tests.support.needs import PROJECT, program

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
RUN_ANYWHERE = [
    line
    for page in (README, PROJECT / "examples/README.md", PROJECT / "docs/users.md")
    for line in manual.shell_lines(page)
    if manual.calls(line) and not manual.needs_a_site(line)
]


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [file for file, _ in manual.links(page) if not file.exists()] == []
    assert [(file.name, at) for file, at in manual.links(page) if at and at not in manual.anchors(file)] == []


def test_the_readme_lists_every_page():
    assert set(DOCS) - {file for file, _ in manual.links(README)} == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_in_the_manual(command):
    assert any(re.search(rf"(joulebook |`){command}\b", page.read_text()) for page in PAGES)


@pytest.fixture(scope="module")
def parser():
    return build_parser(COMMANDS)


@every_page
def test_every_command_line_parses(page, parser, capsys):
    refused = []
    for line in manual.shell_lines(page):
        for words in manual.calls(line):
            try:
                parser.parse_args(words)
            except SystemExit as stop:
                if stop.code:
                    refused.append((line, capsys.readouterr().err.splitlines()[-1]))
    assert refused == []


@every_page
def test_no_command_line_escapes_that_check(page):
    starts = re.findall(r"^ *(?:\$ )?(joulebook (?:{})\b[^\\\n]*)".format("|".join(COMMANDS)), page.read_text(), re.M)
    lines = [line.strip() for line in manual.shell_lines(page)]
    assert [start for start in starts if not any(line.startswith(start.strip()) for line in lines)] == []


@pytest.mark.slow(keep=7)
@every_page
def test_every_command_named_in_a_sentence_has_those_flags(page):
    flags = {
        command.words: {"--help", *(flag for one in command.arguments for flag in one.option_strings)}
        for command in surface.commands()
    }
    for span in re.findall(r"`(joulebook [a-z][^`]*)`", manual.prose(page)):
        words = span.partition(" -- ")[0].split()
        command = " ".join(words[:3]) if " ".join(words[:3]) in flags else " ".join(words[:2])
        assert command in flags, span
        assert {word for word in words if word.startswith("--")} <= flags[command], span


@every_page
def test_every_toml_block_loads_as_settings(page):
    for block in manual.blocks(page):
        if block.language == "toml" and "project" not in (raw := tomllib.loads(block.text)):
            load_rulebook(settings_from(raw))
            for kind, (table, _) in surface.PLUGINS.items():
                for name, options in _below(raw, table).items():
                    if kind != "rules" and name in plugin_names(kind):
                        read_table(options, surface._options(load_plugin(kind, name)), f"{table}.{name}")


def _below(raw, dotted):
    for key in (dotted or "none").split("."):
        raw = raw.get(key, {})
    return raw


@pytest.mark.slow
@pytest.mark.parametrize("line", dict.fromkeys(RUN_ANYWHERE))
def test_the_commands_that_need_no_cluster_run(line, tmp_path):
    (tmp_path / "examples").symlink_to(PROJECT / "examples")
    (tmp_path / "train.py").write_text("sum(range(10**6))\n")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", line], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if written := re.search(r" -o (\S+)", line):
        assert (tmp_path / written[1]).stat().st_size > 1000
    elif line.startswith("source"):
        assert done.stderr == ""
    else:
        assert re.search(r"usage: joulebook|\d (k?Wh|MWh|J|mWh)\b", done.stdout + done.stderr)


def test_the_readme_shows_the_start_of_a_real_report(joulebook):
    [block] = [block for block in manual.blocks(README) if block.language == "console"]
    command, *shown = block.text.splitlines()
    assert command == "$ joulebook report examples/jobs.txt"
    assert len(shown) > 3
    assert joulebook("report", PROJECT / "examples/jobs.txt").stdout.splitlines()[: len(shown)] == shown


def test_the_readmes_make_targets_exist():
    targets = [line.split()[1] for line in manual.shell_lines(README) if line.startswith("make ")]
    assert {"demo", "test", "test-quick"} <= set(targets)
    subprocess.run([program("make"), "--dry-run", *targets], cwd=PROJECT, capture_output=True, check=True)


def test_the_reference_pages_are_up_to_date():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert stale == [], "`make docs` writes them again"


def test_every_argument_has_its_help():
    bare = [(command.words, one.dest) for command in surface.commands() for one in command.arguments if not one.help]
    assert bare == []
