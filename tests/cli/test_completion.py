import subprocess

import pytest

from joulebook import __version__
from tests.support.needs import program


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("rep", {"report", "replay"}),
        ("report --st", {"--strict"}),
        ("report --format h", {"html"}),
        ("report ma", {"march.txt"}),
        ("token create --role sch", {"scheduler"}),
    ],
)
def test_bash_completes_commands_flags_choices_and_files(joulebook, tmp_path, line, offers):
    (tmp_path / "march.txt").touch()
    script = joulebook("completion", "bash").stdout
    press_tab = f"""
        COMP_WORDS=(joulebook {line}); COMP_CWORD={len(line.split())}
        $(complete -p joulebook | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run([program("bash")], input=script + press_tab, cwd=tmp_path, capture_output=True, text=True)
    assert set(done.stdout.split()) == offers


def test_the_version_is_printed(joulebook):
    assert joulebook("--version").stdout == f"joulebook {__version__}\n"
