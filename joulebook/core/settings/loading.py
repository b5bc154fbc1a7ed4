"""Finds and reads the settings file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from joulebook.core.errors import SettingsError
from joulebook.core.settings import Settings, Tables
from joulebook.core.settings.clusters import check_clusters
from joulebook.core.settings.tables import read_table
from joulebook.core.zones import site_zone

FILE_NAME = "config.toml"
MAX_FILE_BYTES = 4 * 2**20


def load_settings(file: str | Path | None = None) -> Settings:
    """The named file, else JOULEBOOK_CONFIG, else the user's, else the site's, else the defaults."""
    path = Path(file) if file else _find_file()
    if path is None:
        return Settings()
    try:
        return settings_from(tomllib.loads(_read_text(path)), path)
    except OSError as error:
        raise SettingsError(f"the settings file {path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise SettingsError(f"{path} nests its values too deeply") from None
    except (ValueError, SettingsError) as error:
        raise SettingsError(f"{path}: {error}") from None


def settings_from(raw: Mapping[str, Any], file: Path | None = None) -> Settings:
    tables = read_table(raw, Tables)
    if tables.site.timezone is not None:
        site_zone(tables.site.timezone)
    if tables.clusters:
        check_clusters(tables.clusters, tables.site.cluster, tables.feedback, tables.admission)
    return Settings(**asdict(tables), file=file)


def _find_file() -> Path | None:
    if named := os.environ.get("JOULEBOOK_CONFIG"):
        return Path(named)
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    candidates = (user_folder / "joulebook" / FILE_NAME, Path("/etc/joulebook") / FILE_NAME)
    return next((path for path in candidates if os.path.exists(path)), None)


def _read_text(path: Path) -> str:
    with path.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise SettingsError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB, the limit")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
