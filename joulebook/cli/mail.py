"""`joulebook mail`: sends each user a report on a period, or writes the mails to a folder."""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from math import ceil, floor
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from joulebook.cli.arguments import add_database_argument, open_current, open_database
from joulebook.cli.sources import comma_list, period_of
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError, SettingsError, UsageError
from joulebook.core.settings import Settings
from joulebook.core.text import encodable, printable
from joulebook.reports.mail.records import EARLIEST_S, LATEST_S, Period, last_whole_period, period_at, period_name

if TYPE_CHECKING:
    from joulebook.store.database import Database
    from joulebook.watcher.mail.edition import Edition


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--since", metavar="T", help="the period's start (default: the schedule's last whole period)")
    parser.add_argument("--until", metavar="T", help="its end, exclusive (default with --since: now)")
    parser.add_argument(
        "--user", metavar="U[,...]", type=comma_list, action="extend", default=[], help="only these, and no digests"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--outbox", metavar="DIR", help="write USER.eml files there, and send and change nothing")
    instead.add_argument("--again", action="store_true", help="send also to those who have had this period's mail")
    instead.add_argument("--unsubscribe", action="store_true", help="stop the reports and digests to --user")
    instead.add_argument("--subscribe", action="store_true", help="start them again")
    add_database_argument(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    if any(printable(user) != user or encodable(user) != user for user in arguments.user):
        raise UsageError("--user holds a character that no user's name has.")
    if arguments.unsubscribe or arguments.subscribe:
        _set_subscriptions(arguments, settings)
        return
    period = _period(arguments, settings)
    if arguments.outbox is None and not settings.mail.is_set_up:
        raise SettingsError(
            "there is no way to send mail. Set smtp_host or sendmail under [mail], or use --outbox DIR."
        )
    if arguments.outbox is not None and (not arguments.outbox or Path(arguments.outbox).is_file()):
        raise UsageError("--outbox takes a folder, in which it writes a file for each user.")
    with open_current(arguments, settings) as (database, settings):
        from joulebook.watcher.mail.edition import Edition

        edition = Edition(database, settings, period)
        if arguments.outbox:
            outcome, problem = _write(edition, arguments, settings), None
        else:
            outcome, problem = _send(database, edition, arguments, settings)
    print(printable(f"{period_name(period, settings.zone)}: {outcome or 'no jobs ran, so there is no mail'}."))
    if problem or edition.failures:
        raise JoulebookError(problem or f"{show.count(edition.failures, 'report')} could not be made.")


def _period(arguments: Namespace, settings: Settings) -> Period:
    since_s, until_s = (
        None if time_s is None else min(max(time_s, EARLIEST_S), LATEST_S) for time_s in period_of(arguments, settings)
    )
    if since_s is None:
        if until_s is None:
            return last_whole_period(time.time(), settings.mail, settings.zone)
        since_s = period_at(until_s - 1, settings.mail, settings.zone).since_s
    until_s = time.time() if until_s is None else until_s
    if since_s >= until_s:
        raise UsageError(f"--since {arguments.since} is in the future.")
    return Period(floor(since_s), ceil(until_s))


def _write(edition: "Edition", arguments: Namespace, settings: Settings) -> str | None:
    from joulebook.watcher.mail.delivery import Addresses, write_piece

    folder, addresses = Path(arguments.outbox), Addresses(settings)
    folder.mkdir(parents=True, exist_ok=True)
    counts = dict.fromkeys((f"written to {folder}", "unsubscribed"), 0)
    for piece in edition.pieces(arguments.user):
        if piece.is_wanted:
            write_piece(folder, piece, settings, addresses, time.time())
        counts[f"written to {folder}" if piece.is_wanted else "unsubscribed"] += 1
    return _listed(counts)


def _send(
    database: "Database", edition: "Edition", arguments: Namespace, settings: Settings
) -> tuple[str | None, str | None]:
    from joulebook.store.mail import recipients_sent
    from joulebook.watcher.mail.delivery import NoServiceError, Postman
    from joulebook.watcher.mail.edition import post

    keys, unsubscribed, again = [], 0, f":{time.time_ns()}" if arguments.again else ""
    for piece in edition.pieces(arguments.user):
        post(database, replace(piece, key=piece.key + again), time.time())
        keys += [piece.key + again] if piece.is_wanted else []
        unsubscribed += not piece.is_wanted
    later = "The watcher sends what waits, and so does this command when it is run again."
    try:
        fates = Postman(database, settings).deliver(keys)
    except NoServiceError as error:
        raise JoulebookError(f"{error}\n{later}") from None
    gone = len(database.fetch(recipients_sent, keys))
    sent, deferred = fates["sent"], fates["deferred"]
    counts = {"sent": sent, "sent before (--again repeats them)": gone - sent, "unsubscribed": unsubscribed}
    counts |= {"to be tried again": deferred, "given up": len(keys) - gone - deferred}
    advice = later if deferred else "Once the address is right, send it with --user U --again."
    return _listed(counts), f"{show.count(len(keys) - gone, 'mail')} did not go. {advice}" if gone < len(keys) else None


def _listed(counts: dict[str, int]) -> str | None:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or None


def _set_subscriptions(arguments: Namespace, settings: Settings) -> None:
    if not arguments.user:
        raise UsageError("name the reader with --user.")
    with open_database(arguments, settings) as database:
        from joulebook.store.mail import set_subscribed
        from joulebook.watcher.mail.edition import DIGESTS, REPORTS

        setting = partial(set_subscribed, subscribed=arguments.subscribe, now_s=int(time.time()))
        for user in arguments.user:
            for topic in (REPORTS, DIGESTS):
                database.write(partial(setting, recipient=user, topic=topic))
            print(f"{user} is {'subscribed' if arguments.subscribe else 'unsubscribed'}.")
