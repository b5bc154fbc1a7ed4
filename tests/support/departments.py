"""A site with two departments, for tests of who sees what.

root ─ physics (alice; prof coordinates it) ─ optics (bobby)
     └ chemistry (carol)
"""

import time
from functools import partial

from joulebook.books.books import Books
from joulebook.core.accounts import Association
from joulebook.core.settings import load_settings
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from joulebook.store.events import add_event
from tests.support.simulated_node import START_S, Work, every, power, sampled
from tests.support.watcher import ALONE, Watcher

SETTINGS = ALONE + "[rules]\nmin_elapsed_s = 60\n[[hardware]]\ncores = 4\nidle_watts = 100\nmax_watts = 400\n"
TREE = [
    Association(account="root"),
    Association(account="physics", parent="root", coordinators=("prof",)),
    Association(account="optics", parent="physics"),
    Association(account="chemistry", parent="root"),
]
ACCOUNTS = {"alice": "physics", "bobby": "optics", "carol": "chemistry"}
JOB_IDS = {"alice": "71000101", "bobby": "72000202", "carol": "73000303"}
MARKUP = "\"'></script><img src=x onerror=alert(1)>"


def secret_of(user):
    """A word that only this user's job name holds."""
    return f"hush{user[::-1]}"


def job_name(user):
    return f"=cmd({secret_of(user)}){MARKUP}"


def departments(folder, settings=""):
    """A watcher that is yet to be started. The three jobs shared one sampled node, and ended a few minutes ago."""
    watcher = Watcher(folder, SETTINGS + settings)
    start = int(time.time() - START_S) // 300 * 300 - 1500
    work = {user: Work(JOB_IDS[user], 1, 0.1, start + 60, start + 960) for user in ACCOUNTS}
    jobs = [one.listed(user=user, account=ACCOUNTS[user], name=job_name(user)) for user, one in work.items()]
    with Database(watcher.db) as database:
        books = Books(database, load_settings(watcher.config))
        database.write(partial(save_account_tree, cluster="", listed=TREE))
        books.put_jobs(jobs)
        books.put_blocks(sampled(every(30, start + 1200, start), [power("node", 200)], list(work.values())))
        books.catch_up()
        database.write(partial(add_event, kind="alert.node", user=None, account=None, data={"node": "n1"}))
    return watcher
