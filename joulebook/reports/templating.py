"""How every template is filled, so that users' text stays text."""

import logging
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TextIO

from jinja2 import (
    BaseLoader,
    ChoiceLoader,
    Environment,
    FunctionLoader,
    PackageLoader,
    StrictUndefined,
    select_autoescape,
)
from markupsafe import Markup
from msgspec import Struct

from joulebook import __version__
from joulebook.core import quantities as show
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.io.inputs import decode
from joulebook.reports import charts
from joulebook.reports.table import Column, Table, label

log = logging.getLogger(__name__)

_MAX_TEXT_CHARACTERS = 2000


class Letter(Struct, frozen=True, omit_defaults=True):
    """A mail's words. The outbox stores it in this form."""

    subject: str
    text: str
    html: str | None = None
    topic: str | None = None  # what its reader can unsubscribe from; None for mail that everyone must get


def environment(
    *loaders: BaseLoader, site_folder: Path | None = None, finalize: Callable[[object], object] | None = None
) -> Environment:
    """A template is looked for in the site's folder first. All but those named *.txt are HTML."""
    own = [FunctionLoader(partial(_site_template, site_folder))] if site_folder else []
    made = Environment(
        loader=ChoiceLoader([*own, *loaders]),
        autoescape=select_autoescape(disabled_extensions=["txt"], default=True),
        undefined=StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals["show"] = show
    made.filters["with_code"] = _with_code
    return made


def html_environment(**shared: object) -> Environment:
    """For pages. Each template also gets `shared`."""
    made = environment(PackageLoader("joulebook"), finalize=_as_short_text)
    made.globals.update(shared, charts=charts, Part=charts.Part, Table=Table, Column=Column, label=label)
    return made


def fill_page(name: str, stream: TextIO, **values: object) -> None:
    """Writes a page that stands alone."""
    stream.writelines(html_environment(version=__version__).get_template(name).generate(values))


def letter(name: str, subject: str, settings: Settings, **values: object) -> Letter:
    """A warning, from the templates of a name such as "alerts/cancelled"."""
    values |= {"subject": subject, "can_reply": settings.mail.reply_to is not None}

    def filled(folder: Path | None) -> Letter:
        text, html = (_letters(folder).get_template(f"{name}.{kind}").render(values) for kind in ("txt", "html"))
        return Letter(subject, text, html)

    if settings.mail.templates_dir:
        try:
            return filled(settings.path(settings.mail.templates_dir))
        except Exception as error:  # A site's template can fail in any way, and the mail must still go.
            log.warning("the site's template for %s was passed over: %s", name, printable(str(error)))
    return filled(None)


@cache
def _letters(site_folder: Path | None) -> Environment:
    return environment(PackageLoader("joulebook"), site_folder=site_folder, finalize=_as_text)


def _site_template(folder: Path, name: str) -> tuple[str, str, Callable[[], bool]] | None:
    path = folder / name
    if not path.is_file():
        return None
    data = path.read_bytes()
    return decode(data), str(path), lambda: path.is_file() and path.read_bytes() == data


def _with_code(text: str) -> Markup:
    """Sets what stands between a pair of backticks as code."""
    parts = re.split("`([^`]+)`", _shortened(text))
    return Markup().join(Markup("<code>%s</code>") % part if at % 2 else part for at, part in enumerate(parts))


def _as_text(value: object) -> object:
    return printable(value) if type(value) is str else value


def _as_short_text(value: object) -> object:
    return _shortened(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _shortened(text: str) -> str:
    return printable(text if len(text) <= _MAX_TEXT_CHARACTERS else text[:_MAX_TEXT_CHARACTERS] + "…")
