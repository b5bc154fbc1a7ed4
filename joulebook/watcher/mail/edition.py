"""Issues all the mails of one period, once: a report for each user, and then the digests."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.books.reports import advised_jobs, holder_sentences, site_news, with_green_starts
from joulebook.books.site import Site
from joulebook.core import quantities as show
from joulebook.core.accounts import AccountTree, ClusterAccount
from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.reports.mail import records
from joulebook.reports.mail.digest import Part, digest, digest_parts
from joulebook.reports.mail.render import Links, renderer
from joulebook.reports.mail.user_report import user_report
from joulebook.reports.templating import Letter
from joulebook.store import mail
from joulebook.store.accounts import account_tree, read_places
from joulebook.store.database import Database
from joulebook.store.families import names_in_several_accounts
from joulebook.store.mail import Issued
from joulebook.watcher.mail.outbox import enqueue, feedback_url, site_url, unsubscribe_url

log = logging.getLogger(__name__)

REPORTS, DIGESTS = "reports", "digests"
_MAX_NAMED_FAILURES = 5


class Piece(Struct, frozen=True):
    key: str
    recipient: str
    letter: Letter
    links: Links
    is_wanted: bool  # its reader has not unsubscribed
    report: records.UserReport | None = None  # None for a digest


class Edition:
    def __init__(self, database: Database, settings: Settings, period: records.Period) -> None:
        self._database, self._settings, self._period = database, settings, period
        self._renderer = renderer(settings)
        self._site = Site(settings)
        self.failures = 0  # users whose report could not be made

    def pieces(self, users: Sequence[str] = (), *, with_digests: bool = True) -> Iterator[Piece]:
        """Changes nothing, and holds one user's jobs at a time. For named users there are no digests."""
        settings, period, news = self._settings, self._period, site_news(self._settings)
        with self._database.read() as connection:
            tree = AccountTree(account_tree(connection), read_places(connection, "manager"))
            readers = self._digest_readers(tree) if with_digests and not users else {}
            # A digest is set against the period before, in which other users may have been at work.
            since_s = records.period_before(period, settings.zone).since_s if readers else period.since_s
            everyone = list(dict.fromkeys(users)) or mail.users_between(connection, since_s, period.until_s)
        parts: list[Part] = []
        for user in everyone:
            try:
                with self._database.read() as connection:
                    jobs = advised_jobs(connection, self._site, user, period)
                    shared_names = names_in_several_accounts(connection, user) if readers else set()
                parts += digest_parts(user, period, jobs, settings, shared_names, tree.moves_s) if readers else []
                report = user_report(user, period, jobs, settings, news) if user else None
                if report:
                    report = self._database.fetch(with_green_starts, self._site, report)
            except JoulebookError:
                raise
            except Exception:  # One odd job must not cost everyone else their mail.
                log.exception("the report of %s could not be made", printable(str(user)))
                self.failures += 1
                continue
            if report and report.sums.jobs:
                yield self._piece(report.user, report)
        for reader, accounts in readers.items():
            own = (one.account for one in tree.associations if reader in one.coordinators)
            subtree = tree.subtree(*(() if accounts is None else own))
            theirs = [part for part in parts if subtree.holds(*part.account, part.started_s)]
            found = digest(period, theirs, accounts, self._site_remarks() if accounts is None else ())
            if found.sums.jobs:
                yield self._piece(reader, found)

    def _digest_readers(self, tree: AccountTree) -> dict[str, set[ClusterAccount] | None]:
        overseen = tree.overseen() if self._settings.mail.coordinators else {}
        return {**overseen, **dict.fromkeys(self._settings.mail.administrators)}

    def _site_remarks(self) -> list[str]:
        since_s, until_s = self._period.since_s, self._period.until_s
        with self._database.read() as connection:
            remarks = holder_sentences(connection, self._site, since_s, until_s, only_with_idle=True)
            failed = mail.recipients_given_up(connection, since_s, until_s)
        if failed:
            names = ", ".join(map(records.clipped, failed[:_MAX_NAMED_FAILURES])) + ", …" * (
                len(failed) > _MAX_NAMED_FAILURES
            )
            remarks.append(f"Mail did not reach {show.count(len(failed), 'recipient')} ({names}). The log says why.")
        return remarks

    def _piece(self, reader: str, content: records.UserReport | records.Digest) -> Piece:
        settings, report = self._settings, content if isinstance(content, records.UserReport) else None
        topic = REPORTS if report else DIGESTS
        with self._database.read() as connection:
            url = unsubscribe_url(connection, settings, reader, topic)
            is_wanted = not mail.is_unsubscribed(connection, reader, topic)
        links = Links(site=site_url(settings), feedback=feedback_url(settings), unsubscribe=url)
        letter = (
            self._renderer.digest(content, links)
            if isinstance(content, records.Digest)
            else self._renderer.report(content, links)
        )
        key = f"{topic}:{self._period.since_s}:{self._period.until_s}:{reader}"
        return Piece(key, reader, replace(letter, topic=topic), links, is_wanted, report)


def post(database: Database, piece: Piece, now_s: float, *, send: bool = True) -> bool:
    """Keeps its report and puts it in the outbox, both or neither. Says whether it is new there."""

    def save(connection: Connection) -> bool:
        if piece.report:
            mail.keep_report(connection, piece.report)
        return send and piece.is_wanted and enqueue(connection, piece.key, piece.recipient, piece.letter, now_s)

    return database.write(save)


class Schedule:
    def __init__(self, database: Database, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        self._database, self._settings, self._clock = database, settings, clock
        # After an outage, the jobs and samples that were missed come in first.
        self._settled_s = clock() + settings.mail.settle_s

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        if self._clock() < self._settled_s or (span := self._due_span()) is None:
            return
        # After an outage each missed period is kept by itself, and one mail covers them all.
        missed = self._periods_in(span)
        for period in missed if len(missed) > 1 else ():
            if not self._issue(period, stopping, send=False):
                return
        if self._issue(span, stopping, send=self._settings.mail.is_set_up):
            self._database.write(partial(mail.note_issued, issued=Issued(span, is_whole=True)))

    def _due_span(self) -> records.Period | None:
        due = records.last_due_period(self._clock(), self._settings.mail, self._settings.zone)
        with self._database.read() as connection:
            last = mail.last_issued(connection)
            if last and not last.is_whole:
                return last.period
            span = records.Period(last.period.until_s, due.until_s) if last else due
            # Less than half a period is what a change of zone or weekday leaves. It joins the next.
            if 2 * (span.until_s - span.since_s) < due.until_s - due.since_s or mail.awaits_totals(connection, span):
                return None
        # Noted first, so that a restart goes on with the same span and so the same keys, however late it comes.
        self._database.write(partial(mail.note_issued, issued=Issued(span, is_whole=False)))
        return span

    def _periods_in(self, span: records.Period) -> list[records.Period]:
        periods, since_s = [], span.since_s
        while since_s < span.until_s:
            until_s = min(records.period_at(since_s, self._settings.mail, self._settings.zone).until_s, span.until_s)
            periods.append(records.Period(since_s, until_s))
            since_s = until_s
        return periods

    def _issue(self, period: records.Period, stopping: Callable[[], bool], *, send: bool) -> bool:
        """False if the watcher stopped first."""
        for piece in Edition(self._database, self._settings, period).pieces(with_digests=send):
            if stopping():
                return False
            post(self._database, piece, self._clock(), send=send)
        return True
