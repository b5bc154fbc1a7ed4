"""All the mails of one period: a report for each user, and then the digests."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct
from sqlalchemy import Connection

from joulebook.analyzer.mail.digest import Part, digest, digest_parts
from joulebook.analyzer.mail.names import clipped
from joulebook.analyzer.mail.periods import Period, period_before
from joulebook.analyzer.mail.records import UserReport
from joulebook.analyzer.mail.render import Links, Rendered
from joulebook.analyzer.mail.user_report import user_report
from joulebook.analyzer.render import quantities as show
from joulebook.core.accounts import AccountTree, ClusterAccount
from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.store import mail
from joulebook.store.accounts import account_tree
from joulebook.store.database import Database
from joulebook.store.families import names_in_several_accounts
from joulebook.watcher.mail.links import feedback_url, site_url, unsubscribe_url
from joulebook.watcher.mail.outbox import Letter, enqueue
from joulebook.watcher.mail.reports import advised_jobs, renderer, site_news, with_green_starts
from joulebook.watcher.site import Site
from joulebook.watcher.stored_reports import holder_sentences

log = logging.getLogger(__name__)

REPORTS, DIGESTS = "reports", "digests"
_MAX_NAMED_FAILURES = 5


class Piece(Struct, frozen=True):
    key: str
    recipient: str
    letter: Letter
    links: Links
    is_wanted: bool  # its reader has not unsubscribed
    report: UserReport | None = None  # None for a digest


class Edition:
    def __init__(self, database: Database, settings: Settings, period: Period) -> None:
        self._database, self._settings, self._period = database, settings, period
        self._renderer = renderer(settings)
        self._site = Site(settings)
        self.failures = 0  # users whose report could not be made

    def pieces(self, users: Sequence[str] = (), *, with_digests: bool = True) -> Iterator[Piece]:
        """Changes nothing, and holds one user's jobs at a time. For named users there are no digests."""
        settings, period, news = self._settings, self._period, site_news(self._settings)
        with self._database.read() as connection:
            readers = self._digest_readers(connection) if with_digests and not users else {}
            # A digest is set against the period before, in which other users may have been at work.
            since_s = period_before(period, settings.zone).since_s if readers else period.since_s
            everyone = list(dict.fromkeys(users)) or mail.users_between(connection, since_s, period.until_s)
        parts: list[Part] = []
        for user in everyone:
            try:
                with self._database.read() as connection:
                    jobs = advised_jobs(connection, self._site, user, period)
                    shared_names = names_in_several_accounts(connection, user) if readers else set()
                parts += digest_parts(user, period, jobs, settings, shared_names) if readers else []
                report = user_report(user, period, jobs, settings, news) if user else None
                if report:
                    with self._database.read() as connection:
                        report = with_green_starts(connection, self._site, report)
            except JoulebookError:
                raise
            except Exception:  # One odd job must not cost everyone else their mail.
                log.exception("the report of %s could not be made", printable(str(user)))
                self.failures += 1
                continue
            if report and report.sums.jobs:
                links, is_wanted = self._links(report.user, REPORTS)
                yield self._piece(REPORTS, report.user, self._renderer.report(report, links), links, is_wanted, report)
        for reader, accounts in readers.items():
            found = digest(period, parts, accounts, self._site_remarks() if accounts is None else ())
            if found.sums.jobs:
                links, is_wanted = self._links(reader, DIGESTS)
                yield self._piece(DIGESTS, reader, self._renderer.digest(found, links), links, is_wanted)

    def _digest_readers(self, connection: Connection) -> dict[str, set[ClusterAccount] | None]:
        overseen = AccountTree(account_tree(connection)).overseen() if self._settings.mail.coordinators else {}
        return {**overseen, **dict.fromkeys(self._settings.mail.administrators)}

    def _site_remarks(self) -> list[str]:
        since_s, until_s = self._period.since_s, self._period.until_s
        with self._database.read() as connection:
            remarks = holder_sentences(connection, self._site, since_s, until_s, only_with_idle=True)
            failed = mail.recipients_given_up(connection, since_s, until_s)
        if failed:
            names = ", ".join(map(clipped, failed[:_MAX_NAMED_FAILURES])) + ", …" * (len(failed) > _MAX_NAMED_FAILURES)
            remarks.append(f"Mail did not reach {show.count(len(failed), 'recipient')} ({names}). The log says why.")
        return remarks

    def _links(self, recipient: str, topic: str) -> tuple[Links, bool]:
        with self._database.read() as connection:
            url = unsubscribe_url(connection, self._settings, recipient, topic)
            is_wanted = not mail.is_unsubscribed(connection, recipient, topic)
        return Links(site=site_url(self._settings), feedback=feedback_url(self._settings), unsubscribe=url), is_wanted

    def _piece(
        self, topic: str, reader: str, body: Rendered, links: Links, is_wanted: bool, report: UserReport | None = None
    ) -> Piece:
        key = f"{topic}:{self._period.since_s}:{self._period.until_s}:{reader}"
        return Piece(key, reader, Letter(body.subject, body.text, body.html, topic), links, is_wanted, report)


def post(database: Database, piece: Piece, now_s: float, *, send: bool = True) -> bool:
    """Keeps its report and puts it in the outbox, both or neither. Says whether it is new there."""
    return database.write(partial(_post, piece=piece, now_s=now_s, send=send))


def _post(connection: Connection, piece: Piece, now_s: float, send: bool) -> bool:
    if piece.report:
        mail.keep_report(connection, piece.report)
    if not send or not piece.is_wanted:
        return False
    letter = piece.letter
    return enqueue(
        connection,
        piece.key,
        piece.recipient,
        letter.subject,
        letter.text,
        letter.html,
        topic=letter.topic,
        now_s=now_s,
    )
