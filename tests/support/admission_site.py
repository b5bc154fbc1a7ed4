"""Books, a queue and a posted meter on a clock that the test moves."""

from datetime import UTC, datetime

from joulebook.books.books import Books
from joulebook.core.settings import load_settings
from joulebook.store import journal
from joulebook.store.accounts import EVERYTHING
from joulebook.watcher.feedback.outlook import job_priorities, read_outlook
from joulebook.watcher.feedback.round import Round
from joulebook.watcher.feedback.why import find_job, why
from tests.support.admission import QueueManager, post_watts, set_cap
from tests.support.feedback import SETTINGS, followed

NOON_S = datetime(2026, 3, 20, 12, tzinfo=UTC).timestamp()
HOUR_S = 3600
GRID = [300, 300, 280, 100, 120, 300, 300, 300, 20, 300]
METERED = "[power]\nmeters = [{}]\n"


class Site:
    def __init__(self, database, folder):
        self.database, self.folder, self.now_s, self.watts = database, folder, NOON_S, 200
        self.configure()
        self.use()

    def configure(self, admission="", power=METERED):
        text = f'site = {{pue = 1.0}}\ncarbon = {{provider = "neso"}}\n{power}\n[admission]\n{admission}'
        (self.folder / "site.toml").write_text(SETTINGS + text)
        self.books = Books(self.database, load_settings(str(self.folder / "site.toml")), lambda: self.now_s)

    def use(self, *levers):
        self.manager = QueueManager(self.books, lambda: self.now_s, *levers)

    def cap(self, watts, level="site", after_s=0):
        set_cap(self.database, watts, self.now_s + after_s, level)

    def pass_time(self, after_s):
        self.now_s += after_s
        followed(self.database, self.now_s)
        post_watts(self.database, self.watts, self.now_s)

    def round(self):
        return Round(self.books, self.manager, "test", clock=lambda: self.now_s)

    def apply(self, after_s=0, acts=True):
        self.pass_time(after_s)
        outcome = self.round().run(acts=acts)
        assert outcome.problems == []
        return outcome

    @property
    def held(self):
        return set(self.manager.holds.values)

    def why(self, job_id):
        with self.database.read() as connection:
            outlook = read_outlook(connection, self.books.site, self.now_s)
            return why(connection, outlook, find_job(connection, job_id, EVERYTHING), self.books.site)

    def feed(self):
        with self.database.read() as connection:
            listed = job_priorities(connection, read_outlook(connection, self.books.site, self.now_s))
        return {job.id: job for job in listed}

    def journal(self, **selection):
        with self.database.read() as connection:
            return journal.read_entries(connection, **selection)
