"""Books in which a busy core draws 1 kWh of facility energy an hour, which is 0.1 kg of CO₂e and 0.25 EUR."""

from contextlib import contextmanager
from datetime import UTC
from functools import partial

from joulebook.books.books import Books
from joulebook.books.budgets import StoredBudgets, save_budgets
from joulebook.core.budgets import Amounts, Budget
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.core.zones import parse_time
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from tests.support.departments import TREE

SETTINGS = """
[site]
timezone = "UTC"
pue = 2
[manager]
kind = "none"
[carbon]
intensity = 100
[cost]
price_per_kwh = 0.25
currency = "EUR"
[[hardware]]
cores = 4
idle_watts = 400
max_watts = 2000
gpus = 2
gpu_idle_watts = 50
gpu_max_watts = 300
"""


def at(text):
    return int(parse_time(text, UTC))


def busy(job_id, start, hours, account="physics", user="alice", **fields):
    start_s, elapsed_s = at(start) if isinstance(start, str) else start, hours * 3600
    known = {"state": "COMPLETED", "end_s": start_s + elapsed_s, "cpu_time_s": elapsed_s, "nodes": 1, "cpus": 1}
    times = {"submit_s": start_s, "start_s": start_s, "elapsed_s": elapsed_s}
    return Job(id=str(job_id), user=user, account=account, **times, **(known | fields))


def budget(account="physics", since="2026-03-01", until="2026-04-01", kwh=None, co2e_kg=None, cost=None, **fields):
    limits = Amounts(kwh, co2e_kg, cost)
    return Budget(account=account, since_s=at(since), until_s=until and at(until), limits=limits, **fields)


@contextmanager
def books_with(folder, jobs, settings="", tree=TREE):
    (folder / "site.toml").write_text(SETTINGS + settings)
    with Database(folder / "site.db", create=True) as database:
        books = Books(database, load_settings(folder / "site.toml"))
        database.write(partial(save_account_tree, cluster="", listed=tree))
        add_jobs(books, *jobs)
        yield books


def add_jobs(books, *jobs):
    books.put_jobs(list(jobs))
    books.catch_up()


def grant(books, *budgets, now="2026-01-01"):
    return save_budgets(books.database, books.site, [(one, None) for one in budgets], "admin", at(now))


def standing(books, now, *budgets):
    """Of these budgets, else of the stored ones."""
    with books.database.read() as connection:
        found = StoredBudgets(connection, books.site, at(now))
        return found.states(budgets or found.budgets())
