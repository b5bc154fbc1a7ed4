import json
import os
from argparse import Namespace

import pytest

from joulebook.cli.output import check_output, open_output, write_rows
from joulebook.core.errors import JoulebookError


def to(path, form=None):
    return Namespace(output=str(path), format=form)


def test_a_failure_leaves_the_old_file_and_no_litter(tmp_path):
    old = tmp_path / "report.json"
    old.write_text("old")
    check_output(to(old))
    with pytest.raises(KeyboardInterrupt), open_output(to(old)) as stream:
        stream.write("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    target, link = tmp_path / "private", tmp_path / "link.json"
    target.touch(0o600)
    link.symlink_to(target)
    write_rows([{"a": None}], to(link))
    assert json.loads(target.read_text()) == [{"a": None}]
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)


def test_the_format_flag_beats_the_suffix(tmp_path):
    write_rows([{"a": "=1", "b": None}], to(tmp_path / "x.json", "csv"))
    assert (tmp_path / "x.json").read_text() == "a,b\n'=1,\n"


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check_output(to(pipe))
        write_rows([{"check": "[b]rapl", "found": False, "watts": None}], to(pipe))
        assert reader.read().split() == ["check", "found", "watts", "[b]rapl", "no", "?"]


@pytest.mark.parametrize(("name", "cause"), [("no/x", "folder does not exist"), (".", "is a folder"), ("in", "input")])
def test_a_bad_target_is_refused_early(tmp_path, name, cause):
    (tmp_path / "in").touch()
    with pytest.raises(JoulebookError, match=cause):
        check_output(to(tmp_path / name), [str(tmp_path / "in")])


@pytest.mark.parametrize("name", ["site.toml", "grid.csv", "tree.txt", "my.token"])
@pytest.mark.parametrize("command", [["report", "-"], ["fairshare"], ["budget", "show"], ["export", "--format=csv"]])
def test_no_command_writes_over_the_settings_or_a_file_that_they_name(joulebook, tmp_path, command, name):
    for file in ("grid.csv", "tree.txt", "my.token"):
        (tmp_path / file).write_text("kept")
    settings = '[carbon]\nfile = "grid.csv"\n[fairshare]\ntree = "tree.txt"\n[watcher]\ntoken_file = "my.token"\n'
    (tmp_path / "site.toml").write_text(settings)
    before = (tmp_path / name).read_text()
    done = joulebook(*command, "--config", tmp_path / "site.toml", "-o", tmp_path / name, input="")
    assert (done.returncode, "would overwrite an input" in done.stderr) == (2, True)
    assert (tmp_path / name).read_text() == before
