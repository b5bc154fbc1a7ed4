"""A report or a digest as a subject, a plain text and HTML, which together stay under 100 kB."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from email import quoprimime
from functools import partial
from pathlib import Path
from textwrap import fill
from typing import Any
from urllib.parse import quote

from jinja2 import PackageLoader, PrefixLoader, TemplateError
from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.errors import SettingsError
from joulebook.core.settings import Settings
from joulebook.reports.mail import wording
from joulebook.reports.mail.records import Digest, UserReport, clipped, period_name, period_noun, short_date
from joulebook.reports.templating import Letter, environment

MAX_MAIL_BYTES = 100_000
_HEADER_BYTES = 6_000
_MAX_LINKED_CHARACTERS = 100


class Links(Struct, frozen=True, kw_only=True):
    site: str | None = None
    feedback: str | None = None
    unsubscribe: str | None = None

    def job(self, job_id: str | None, cluster: str | None = None) -> str | None:
        """Its page on the dashboard. Ids repeat from cluster to cluster."""
        if self.site is None or not job_id or len(job_id) + len(cluster or "") > _MAX_LINKED_CHARACTERS:
            return None
        return f"{self.site}/jobs/{quote(job_id, safe='')}" + (f"?cluster={quote(cluster, safe='')}" if cluster else "")


class Renderer:
    """A file in `templates_dir` takes the place of the built-in one, which it can reach as `builtin/NAME`."""

    def __init__(self, zone: tzinfo, cluster: str | None = None, templates_dir: Path | None = None) -> None:
        self._zone, self._cluster, self._templates_dir = zone, cluster, templates_dir
        if templates_dir and not templates_dir.is_dir():
            raise SettingsError(f"templates_dir under [mail]: {templates_dir} is not a folder")
        self._builtin = builtin = PackageLoader("joulebook", "templates/mail")
        self._environment = environment(builtin, PrefixLoader({"builtin": builtin}), site_folder=templates_dir)
        self._environment.globals |= {"wording": wording, "zone": zone}
        self._environment.filters |= {"clipped": clipped, "date": partial(short_date, zone=zone), "fill": _filled}

    def report(self, report: UserReport, links: Links) -> Letter:
        return self._first_that_fits("report", _ever_shorter(report), links)

    def digest(self, digest: Digest, links: Links) -> Letter:
        return self._first_that_fits("digest", iter((digest, replace(digest, fixes=(), sheets=()))), links)

    def page(self, name: str, **values: Any) -> str:
        with self._site_errors(name):
            return self._environment.get_template(name).render(cluster=self._cluster, **values)

    def check(self) -> None:
        """Finds a mistake in the syntax of the site's templates before the first mail is due."""
        for name in self._builtin.list_templates():
            with self._site_errors(name):
                self._environment.get_template(name)

    @contextmanager
    def _site_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            if self._templates_dir is None:
                raise
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            where = f"{getattr(error, 'filename', None) or f'{name} with the templates in {self._templates_dir}'}{line}"
            raise SettingsError(f"{where}: {error}. Correct the template, or remove it.") from None

    def _first_that_fits(self, kind: str, versions: Iterator[UserReport | Digest], links: Links) -> Letter:
        for index, version in enumerate(versions):
            values: dict[str, object] = {kind: version, "links": links, "shortened": index > 0}
            values |= {
                "period": period_name(version.period, self._zone),
                "noun": period_noun(version.period, self._zone),
            }
            subject, text, html = (self.page(f"{kind}{end}", **values) for end in ("_subject.txt", ".txt", ".html"))
            html = "\n".join(filter(None, (line.strip() for line in html.split("\n"))))
            if _sent_bytes(text) + _sent_bytes(html) + _HEADER_BYTES < MAX_MAIL_BYTES:
                return Letter(" ".join(subject.split()), text, html)
        raise SettingsError(f"even the shortest {kind} is over 100 kB. Shorten the templates in {self._templates_dir}.")


def renderer(settings: Settings) -> Renderer:
    folder = settings.mail.templates_dir
    return Renderer(
        settings.zone, None if settings.clusters else settings.site.cluster, settings.path(folder) if folder else None
    )


def _ever_shorter(report: UserReport) -> Iterator[UserReport]:
    """The summary and the fixes stay to the last."""
    yield report
    for rows, problems in ((4, 6), (2, 3), (1, 1)):
        shorter = tuple(
            replace(
                one,
                latest=replace(one.latest, rows=one.latest.rows[:rows]),
                problems=tuple(sorted(one.problems, key=lambda problem: -(problem.at_stake_j or 0))[:problems]),
                closer_look=(),
                histories=one.histories[: rows // 2],
            )
            for one in report.analyses
        )
        yield replace(report, analyses=shorter)
    yield replace(report, analyses=(), news=())


def _sent_bytes(text: str) -> int:
    return len(quoprimime.body_encode(text.encode().decode("latin-1"), eol="\r\n"))


def _filled(text: str, indent: int = 0) -> str:
    margin = " " * indent
    return fill(
        text, 76, initial_indent=margin, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
    )
