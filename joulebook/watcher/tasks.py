"""The watcher's timed work: which tasks the settings call for, and how often each runs."""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from math import inf
from typing import cast

from joulebook.books.books import Books
from joulebook.books.clusters import cluster_books, cluster_managers, task_name
from joulebook.books.fairshare import keep_usage
from joulebook.books.history import keep_powered_down
from joulebook.budget.fairshare.usage import Assessor
from joulebook.core.errors import SettingsError
from joulebook.core.plugins import load_plugin
from joulebook.managers.lookup import saved_tree
from joulebook.managers.protocol import Manager, PowerStates
from joulebook.reports.mail.render import renderer
from joulebook.store.database import Database
from joulebook.store.events import expire_events
from joulebook.store.history import was_ever_off
from joulebook.store.tokens import expire_sessions
from joulebook.watcher.alerts import Alerter, Webhook, cancelling_levers
from joulebook.watcher.budget_warnings import warn_of_budgets
from joulebook.watcher.carbon import fetcher
from joulebook.watcher.feedback.round import Timed
from joulebook.watcher.following import Follower
from joulebook.watcher.mail.delivery import Postman
from joulebook.watcher.mail.edition import Schedule
from joulebook.watcher.power.changes import announce
from joulebook.watcher.power.meters import Meters
from joulebook.watcher.power.signal import has_caps
from joulebook.watcher.service import Task
from joulebook.watcher.timeseries.archive import Archive
from joulebook.watcher.timeseries.server import authorization
from joulebook.watcher.timeseries.stream import Stream

_EXPIRY_EVERY_S = 600


_FEEDBACK_DUE_EVERY_S = 2
_FOLLOWING_DUE_EVERY_S = 0.2
_BOOKS_EVERY_S = 2
_FAIRSHARE_EVERY_S = 300
_WEBHOOK_EVERY_S = 2
_DELIVERY_EVERY_S = 1
_REPORTS_DUE_EVERY_S = 60
_STREAM_EVERY_S = 2
_TRIM_EVERY_S = 5
_POWER_AT_MOST_EVERY_S = 0.5
_NEVER_OFF_EVERY_S = 600


def all_tasks(books: Books) -> list[Task]:
    """Raises SettingsError for wrong settings, before anything has been started."""
    database, site = books.database, books.site
    # Wrong fair-share settings and a wrong tree are refused at the start.
    Assessor(site.settings)
    saved_tree(site.settings)
    return [
        Task("expiry", _EXPIRY_EVERY_S, partial(_expire, database)),
        *(task for own, manager in cluster_managers(books) for task in _feedback_tasks(own, manager)),
        *carbon_tasks(books),
        *(
            Task(task_name("manager", own), _FOLLOWING_DUE_EVERY_S, Follower(own, manager.feed()).turn)
            for own, manager in cluster_managers(books)
            if manager
        ),
        Task("books", _BOOKS_EVERY_S, books.keep),
        Task("shares", _FAIRSHARE_EVERY_S, lambda stopping: keep_usage(database, site, time.time(), stopping)),
        *alert_tasks(books),
        *mail_tasks(books),
        *timeseries_tasks(books),
        Task("budgets", site.settings.budgets.every_s, lambda _: warn_of_budgets(database, site, time.time())),
        *_power_tasks(books),
    ]


def _expire(database: Database, stopping: Callable[[], bool]) -> None:
    now_s = time.time()
    database.write(partial(expire_sessions, now_s=now_s))
    while database.write(partial(expire_events, now_s=now_s)) and not stopping():
        pass


def _feedback_tasks(books: Books, manager: Manager | None) -> list[Task]:
    settings = books.site.settings
    table = settings.feedback
    # A site that is followed through its REST API may have none of the manager's commands, and advice can do without.
    has_levers = bool(manager and manager.abilities.levers) and (table.mode == "apply" or not settings.manager.rest_url)
    if not (has_levers or table.priority_file or table.budget_file):
        return []
    every_s = min(table.every_s, settings.admission.every_s, _FEEDBACK_DUE_EVERY_S)
    return [Task(task_name("feedback", books), every_s, Timed(books, manager if has_levers else None).turn)]


def carbon_tasks(books: Books) -> list[Task]:
    found = {}
    for own in dict.fromkeys([books, *cluster_books(books)]):
        settings = own.site.settings
        if settings.carbon.provider is None:
            continue
        try:
            if settings.carbon.file is not None:
                raise SettingsError("[carbon] has both file and provider, and only the file would count. Remove one.")
            provider = load_plugin("carbon_providers", settings.carbon.provider)(settings)
        except SettingsError as error:
            raise SettingsError(own.site.about(str(error))) from None
        feeds = (provider.feed, provider.forecast_feed if settings.carbon.forecasts else None)
        if feeds not in found:
            found[feeds] = Task(task_name("carbon", own), fetcher.EVERY_S, fetcher.Fetcher(own, provider).turn)
    return list(found.values())


def alert_tasks(books: Books) -> list[Task]:
    settings = books.site.settings
    table = settings.alerts
    if not table.enabled:
        return []
    if table.cancels_anywhere and not settings.mail.is_set_up:
        raise SettingsError(
            "cancel under [alerts] needs mail, since no job is cancelled before its owner was warned. "
            "Set smtp_host or sendmail under [mail]."
        )
    managers = cluster_managers(books) if table.cancels_anywhere else []
    levers = {own.site.cluster: manager.levers() for own, manager in managers if manager}
    if table.cancels_anywhere and settings.feedback.mode == "apply" and not levers:
        raise SettingsError(
            "cancel under [alerts] needs a manager that this machine can ask. Set kind under [manager]."
        )
    found = [Task("alerts", table.every_s, Alerter(books.database, settings, cancelling_levers(levers)).turn)]
    if table.webhook_url:
        found.append(Task("webhook", _WEBHOOK_EVERY_S, Webhook(books.database, settings).turn))
    return found


def mail_tasks(books: Books) -> list[Task]:
    settings, found = books.site.settings, []
    if settings.mail.templates_dir:
        renderer(settings).check()
    if settings.mail.schedule != "never":
        found.append(Task("reports", _REPORTS_DUE_EVERY_S, Schedule(books.database, settings).turn))
    if settings.mail.is_set_up:
        found.append(Task("mail", _DELIVERY_EVERY_S, Postman(books.database, settings).turn))
    return found


def timeseries_tasks(books: Books) -> list[Task]:
    settings = books.site.settings
    table = settings.timeseries
    if table.url is None:
        return []
    if find_spec("influxdb_client") is None:
        raise SettingsError("[timeseries] needs influxdb-client. Install joulebook with the extra [influx].")
    if table.archive and 0 < settings.retention.samples_days <= table.local_days:
        raise SettingsError(
            "samples_days under [retention] must be more than local_days under [timeseries], since it is for how long "
            "samples are read back. Set it to the server's -retentionPeriod."
        )
    if table.ca_file and not settings.path(table.ca_file).is_file():
        raise SettingsError(f"ca_file under [timeseries] names {settings.path(table.ca_file)}, which is no file.")
    authorization(settings)
    stream = Stream(books)
    found = [Task("timeseries", _STREAM_EVERY_S, stream.send), Task("timeseries queue", _TRIM_EVERY_S, stream.trim)]
    if table.archive:
        found.append(Task("timeseries archive", table.settle_s / 2, Archive(books).check))
    return found


def _power_tasks(books: Books) -> list[Task]:
    settings = books.site.settings
    every_s = max(settings.collector.interval_s, _POWER_AT_MOST_EVERY_S)
    found = [Task("power", every_s, lambda _: announce(books.database, books.site, time.time()))]
    if (meters := Meters(settings)).polled:
        found.append(Task("power meters", every_s, partial(meters.read, books.database)))
    for own, manager in cluster_managers(books):
        if manager and hasattr(feed := manager.feed(), "powered_down"):
            read = PowerStatesReader(books, cast(PowerStates, feed)).turn
            found.append(Task(task_name("power states", own), own.site.settings.manager.poll_s, read))
    return found


class PowerStatesReader:
    """A manager that has never powered a node down is seldom asked, unless a cap depends on the answer."""

    def __init__(self, books: Books, feed: PowerStates, clock: Callable[[], float] = time.time) -> None:
        self._books, self._feed, self._clock = books, feed, clock
        self._read_s = -inf

    def turn(self, _: Callable[[], bool] = bool) -> None:
        database, site, cluster = self._books.database, self._books.site, self._feed.cluster()
        if 0 <= (now_s := self._clock()) - self._read_s < _NEVER_OFF_EVERY_S:
            with database.read() as connection:
                if not (was_ever_off(connection, cluster) or has_caps(connection, site, now_s)):
                    return
        names, self._read_s = self._feed.powered_down(), self._clock()
        database.write(partial(keep_powered_down, site=site, cluster=cluster, names=names, now_s=self._read_s))
