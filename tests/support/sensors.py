"""File trees for sensors to read, and sums of what they report."""

import os
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from joulebook.collector.sensors.protocol import SensorContext, SensorUnavailableError
from joulebook.core.plugins import load_plugin
from tests.support.needs import shared


def sensor(plugin, sys_root="/nonexistent/sys", /, **options):
    return load_plugin("sensors", plugin)(SensorContext(node="n1", sys_root=Path(sys_root), options=options))


def refusal(plugin, sys_root="/nonexistent/sys", /, **options):
    """Why the sensor gives nothing, whether it finds that out when built or when read."""
    with pytest.raises(SensorUnavailableError) as caught:
        built = sensor(plugin, sys_root, **options)
        try:
            built.read()
        finally:
            built.close()
    return caught.value


def put(folder, **files):
    """Replaces each file by renaming, as a careful writer does."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / ".new").write_text(f"{value}\n")
        (folder / ".new").rename(folder / name)
    return folder


def secret_file(path, text="test-only"):
    path.write_text(f"{text}\n")
    path.chmod(0o600)
    return str(path)


def unpack_capture(archive, folder, is_wanted):
    with tarfile.open(shared(f"data/sysfs/{archive}")) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has no filters.
        tar.extractall(folder, [member for member in tar if is_wanted(member.name)])


def real_tree(archive, folder):
    unpack_capture(archive, folder, lambda name: "/cgroup" not in name)
    return folder / "sys"


def watts(readings):
    return _by_domain(readings, "power_mw", 1e3)


def joules(readings):
    return _by_domain(readings, "energy_uj", 1e6)


def _by_domain(readings, field, divisor):
    """None for a domain with an unknown part."""
    parts = {}
    for meter in readings.meters:
        parts.setdefault(meter.domain, []).append(getattr(meter, field))
    return {domain: None if None in values else sum(values) / divisor for domain, values in parts.items()}


@contextmanager
def public_folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@contextmanager
def without_root():
    """Root can read any file, so a test of permissions has to be someone else for a moment."""
    was_root = os.geteuid() == 0
    if was_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if was_root:
            os.seteuid(0)
