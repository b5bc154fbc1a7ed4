import subprocess
import sys
from pathlib import Path

import pytest

from joulebook.client.places import default_database
from tests.support import needs


@pytest.mark.parametrize("service", ["collector", "watcher"])
def test_systemd_accepts_the_unit_and_finds_it_little_exposed(tmp_path, service):
    analyze = needs.program("systemd-analyze")
    unit = tmp_path / f"joulebook-{service}.service"
    text = (needs.PROJECT / "deploy" / unit.name).read_text()
    unit.write_text(text.replace("/opt/joulebook/bin", str(Path(sys.executable).parent)))
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True, check=True)
    assert unit.name not in verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=30", unit], capture_output=True, check=True)


def test_the_watchers_unit_leaves_the_choice_of_database_to_the_settings(monkeypatch):
    lines = (needs.PROJECT / "deploy/joulebook-watcher.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    assert "--db" not in unit["ExecStart"]
    monkeypatch.setenv(*unit["Environment"].split("="))
    assert default_database().parent == Path("/var/lib", unit["StateDirectory"])
