"""The limits that were found on the devices, kept on disk for as long as joulebook's own are in their place."""

import threading
from pathlib import Path

import msgspec
from msgspec import Struct

from joulebook.collector.limits.devices import Setting
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.files import replacing, sync_folder
from joulebook.core.settings.limits import Kind


class Saved(Struct, frozen=True, kw_only=True):
    found: Setting
    own_watts: tuple[float, ...]  # What the device may show by joulebook's doing. Anything else is someone else's.
    fallback_watts: float | None  # this device's part


class SavedLimits:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._kinds: dict[Kind, dict[str, Saved]] = {}
        try:
            self._kinds = msgspec.json.decode(path.read_bytes(), type=dict[Kind, dict[str, Saved]])
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            # Going on would take joulebook's own limits for the site's.
            raise SettingsError(
                f"the saved power limits in {path} cannot be read: {error}. Check the devices' limits, then remove it."
            ) from None

    def kinds(self) -> list[Kind]:
        return list(self._kinds)

    def of(self, kind: Kind) -> dict[str, Saved]:
        return self._kinds.get(kind, {})

    def put(self, kind: Kind, name: str, saved: Saved | None) -> None:
        """It is durable when this returns."""
        with self._lock:
            devices = {key: one for key, one in (self.of(kind) | {name: saved}).items() if one}
            kinds = {key: some for key, some in (self._kinds | {kind: devices}).items() if some}
            if kinds != self._kinds:
                try:
                    self._write(kinds)
                except OSError as error:
                    raise JoulebookError(f"{self._path} cannot be written: {error.strerror}") from None
                self._kinds = kinds

    def _write(self, kinds: dict[Kind, dict[str, Saved]]) -> None:
        if kinds:
            with replacing(self._path, draft=self._path.with_suffix(".new"), mode=0o666) as stream:
                stream.write(msgspec.json.encode(kinds))
        else:
            self._path.unlink(missing_ok=True)
        sync_folder(self._path.parent)
