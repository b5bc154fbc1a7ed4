"""Books with a history and a queue, and levers that are only a dictionary.

root ─ science ─ physics (alice, who wastes; carol) and biology (bob, who does not)
"""

from functools import partial

import msgspec
from msgspec.structs import replace

from joulebook.core.accounts import Association
from joulebook.core.budgets import Amounts, Budget
from joulebook.core.feedback import Position, SchedulerSetup
from joulebook.core.jobs import Job
from joulebook.managers.protocol import Abilities
from joulebook.store.accounts import save_account_tree
from joulebook.store.budgets import set_budgets
from joulebook.store.sql import write_note
from joulebook.watcher.following import Place

SETTINGS = 'manager = {kind = "none"}\nhardware = [{cores = 4, idle_watts = 100, max_watts = 400}]\n'
ACCOUNTS = {"alice": "physics", "bob": "biology", "carol": "physics"}
TREE = [
    Association(account="root", shares=1),
    Association(account="science", parent="root", shares=1),
    *(Association(account=name, parent="science", shares=1) for name in ("physics", "biology")),
    *(Association(account=account, user=user, shares=1) for user, account in ACCOUNTS.items()),
]
PENDING = {"11": "alice", "12": "bob", "13_[0-8:2%1]": "carol"}


def fill(books, now_s):
    def job(job_id, user, **facts):
        names = {"id": job_id, "raw_id": job_id.partition("_")[0], "cluster": "lab"}
        return Job(**names, user=user, account=ACCOUNTS[user], submit_s=now_s - 9000, nodes=1, cpus=4, **facts)

    ran = {"state": "COMPLETED", "start_s": now_s - 7200, "end_s": now_s - 3600, "elapsed_s": 3600}
    books.database.write(partial(save_account_tree, cluster="lab", listed=TREE))
    books.put_jobs([job("1", "alice", cpu_time_s=1, **ran), job("2", "bob", cpu_time_s=14_400, **ran)])
    books.put_jobs(
        job(job_id, user, state="PENDING", elapsed_s=0, array_id="13" if "_" in job_id else None)
        for job_id, user in PENDING.items()
    )
    books.catch_up()
    followed(books.database, now_s)


def followed(database, until_s):
    database.write(partial(write_note, name="followed:lab", value=msgspec.json.encode(Place(until_s, [])).decode()))


def set_budget(database, kwh, account=None, user=None, since_s=0, until_s=4_000_000_000, **terms):
    budget = Budget(account=account, user=user, since_s=since_s, until_s=until_s, limits=Amounts(kwh), **terms)
    database.write(partial(set_budgets, wanted=[(budget, None)], by="test", now_s=0))
    return budget


class MemoryLever:
    def __init__(self, positions):
        self.positions = positions
        self.batches = []
        self.before_writing = self.after_writing = lambda: None

    def read(self, targets):
        return dict(self.positions)

    def write(self, moves):
        self.batches.append(moves)
        self.before_writing()
        for move in moves:
            self.set(move.target, value=move.value)
        self.after_writing()

    def set(self, target, **changes):
        self.positions[target] = replace(self.positions[target], **changes)

    @property
    def values(self):
        return {target.removeprefix("lab/"): one.value for target, one in self.positions.items() if one.value}


class MemoryLevers:
    """A manager and its levers in one."""

    def __init__(self, *names, priority_range=None):
        names = names or ("job_limit", "site_factor", "comment")
        self.abilities = Abilities(title="Memory", export_command="", levers=names, priority_range=priority_range)
        self.factors = MemoryLever(
            {f"lab/{job_id[:2]}": Position(None, user, ACCOUNTS[user]) for job_id, user in PENDING.items()}
        )
        names = {"/".join(filter(None, ("lab", one.account, one.user))): one for one in TREE}
        self.limits = MemoryLever({name: Position(None, one.user, one.account) for name, one in names.items()})
        self.holds = MemoryLever(dict(self.factors.positions))
        self.by_name = {"site_factor": self.factors, "priority": self.factors, "job_limit": self.limits}
        self.by_name |= {"hold": self.holds, "gate": self.holds}
        self.scheduler = SchedulerSetup()

    def levers(self):
        return self

    def cluster(self):
        return "lab"

    def lever(self, name):
        assert name in self.abilities.levers
        return self.by_name.setdefault(name, MemoryLever({}))

    def setup(self, table):
        return self.scheduler
