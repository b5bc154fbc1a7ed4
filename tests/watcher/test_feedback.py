import json
import threading
import time
from datetime import UTC, datetime
from functools import partial

import pytest

from joulebook.books.books import Books
from joulebook.books.clusters import books_of
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import Position, SchedulerSetup
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.managers.commands import CommandTimeoutError
from joulebook.store import journal
from joulebook.store.accounts import EVERYTHING
from joulebook.store.budgets import delete_budget
from joulebook.store.database import Database
from joulebook.watcher.feedback.outlook import read_outlook
from joulebook.watcher.feedback.round import RETRY_S, Round, Timed
from joulebook.watcher.feedback.why import find_job, why
from tests.support.feedback import SETTINGS, MemoryLevers, fill, followed, set_budget

DAY_S = 86_400


class Crash(BaseException):
    pass


def raising(error):
    def fail():
        raise error

    return fail


class Site:
    def __init__(self, database, folder):
        self.database, self.folder, self.levers = database, folder, MemoryLevers()
        self.factors, self.limits = self.levers.factors, self.levers.limits
        self.now_s = datetime(2026, 3, 20, 12, tzinfo=UTC).timestamp()
        self.configure("")
        fill(self.books, self.now_s)

    def configure(self, settings):
        (self.folder / "site.toml").write_text(SETTINGS + settings)
        self.books = Books(self.database, load_settings(str(self.folder / "site.toml")), lambda: self.now_s)

    def round(self):
        return Round(self.books, self.levers, "test", clock=lambda: self.now_s)

    def apply(self, **options):
        return self.round().run(acts=True, **options)

    def wait(self, seconds):
        self.now_s += seconds
        followed(self.database, self.now_s)

    def journal(self, **selection):
        with self.database.read() as connection:
            return journal.read_entries(connection, **selection)


@pytest.fixture
def site(tmp_path):
    with Database(tmp_path / "site.db") as database:
        yield Site(database, tmp_path)


def test_the_wasteful_user_comes_last_within_the_range_and_a_second_round_writes_nothing(site):
    site.configure("feedback = {site_factor_min = 100, site_factor_max = 400}")
    site.apply()
    values = {job: int(value) for job, value in site.factors.values.items()}
    assert 100 <= values["11"] < min(values["12"], values["13"]) <= max(values.values()) <= 400
    site.wait(60)
    assert site.apply().changes == []
    assert len(site.factors.batches) == 1
    assert "without the malus" in site.journal(target="lab/11")[0].reason


def test_a_slight_drift_is_not_written_and_a_new_range_is(site):
    site.apply()
    first = site.factors.values
    site.configure("feedback = {site_factor_max = 10050}")
    assert site.apply().changes == []
    site.configure("feedback = {site_factor_max = 20000}")
    assert len(site.apply().changes) == len(first)
    site.round().undo()
    assert site.factors.values == {}
    assert [entry.state for entry in site.journal(target="lab/11")] == ["undone", "undone", "done"]


def test_advice_moves_nothing_and_is_journalled_once(site):
    set_budget(site.database, 0.01, "physics")
    for _ in range(2):
        assert len(site.round().run(acts=False).changes) == 4
    assert site.factors.batches == site.limits.batches == []
    assert [(entry.target, entry.state) for entry in site.journal()] == [("lab/physics", "advised")]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("holder", "held"),
    [
        ({"account": "science"}, {"science": "0"}),
        ({"user": "alice"}, {"physics/alice": "0"}),
        ({"user": "bob", "account": "science"}, {"biology/bob": "0"}),
        ({"user": "carol"}, {}),
    ],
)
def test_an_exhausted_budget_holds_its_own_jobs_alone(site, holder, held):
    set_budget(site.database, 0.01, **holder)
    site.apply()
    assert site.limits.values == held


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("way", ["top-up", "new period", "end", "deletion", "policy"])
def test_a_block_lifts_by_itself_and_the_old_limit_comes_back(site, way):
    site.limits.set("lab/physics", value="50")
    terms = {"until_s": int(site.now_s) + DAY_S} if way == "end" else {"renews": "month"}
    budget = set_budget(site.database, 0.01, "physics", **terms)
    site.apply()
    assert site.limits.values == {"physics": "0"}
    if way == "top-up":
        set_budget(site.database, 100, "physics", **terms)
    elif way == "deletion":
        site.database.write(partial(delete_budget, key=budget.key, by="test", reason=None, now_s=site.now_s))
    elif way == "policy":
        site.configure('budgets = {when_exhausted = "warn"}')
    else:
        site.now_s += 12 * DAY_S  # and the books are stale by then
    site.apply()
    assert site.limits.values == {"physics": "50"}


def test_deprioritising_reaches_the_accounts_below_and_holds_nothing(site):
    site.configure('budgets = {when_exhausted = "deprioritise"}')
    site.apply()
    set_budget(site.database, 0.01, "science")
    site.apply()
    assert site.factors.values == site.limits.values == {}
    set_budget(site.database, 100, "science")
    site.apply()
    assert site.factors.values.keys() == {"11", "12", "13"}


@pytest.mark.parametrize("known_to_be_behind", [False, True])
def test_stale_books_tighten_nothing(site, known_to_be_behind):
    site.apply()
    before = site.factors.values
    set_budget(site.database, 0.01, "physics")
    site.configure("feedback = {site_factor_max = 100}")
    site.factors.positions["lab/14"] = Position(None, "bob", "biology")
    site.now_s += 0 if known_to_be_behind else 901
    site.apply(stale=known_to_be_behind)
    assert site.limits.values == {}
    assert site.factors.values.items() > before.items()
    site.wait(0)
    site.apply()
    assert site.limits.values == {"physics": "0"}
    assert max(map(int, site.factors.values.values())) <= 100


def test_a_limit_changed_by_hand_is_theirs_until_the_budget_is_no_longer_exhausted(site):
    set_budget(site.database, 0.01, "physics")
    site.apply()
    for value in (None, "0"):
        site.limits.set("lab/physics", value=value)
        assert "lab/physics" in site.apply().notes[0]
        site.round().undo()
        assert site.limits.positions["lab/physics"].value == value
    set_budget(site.database, 100, "physics")
    site.apply()
    assert site.limits.values == {"physics": "0"}
    site.limits.set("lab/physics", value="7")
    set_budget(site.database, 0.01, "physics")
    site.apply()
    assert site.limits.values == {"physics": "0"}


def test_a_factor_that_was_reset_by_hand_is_not_set_again(site):
    site.apply()
    site.factors.set("lab/11", value=None)
    site.apply()
    site.round().undo()
    site.apply()
    assert site.factors.values.keys() == {"12", "13"}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("moment", ["before_writing", "after_writing"])
@pytest.mark.parametrize("undoing", [False, True])
def test_a_crash_on_either_side_of_acting_is_repaired(site, moment, undoing):
    site.limits.set("lab/physics", value="50")
    set_budget(site.database, 0.01, "physics")
    if undoing:
        site.apply()
    setattr(site.limits, moment, raising(Crash()))
    with pytest.raises(Crash):
        site.round().undo() if undoing else site.apply()
    [left_open] = site.journal(states=["intended"])
    setattr(site.limits, moment, lambda: None)

    site.apply()
    assert site.limits.values == {"physics": "0"}
    [settled] = [entry for entry in site.journal() if entry.id == left_open.id]
    assert settled.state == ("done" if moment == "after_writing" else "failed")
    site.round().undo()
    assert site.limits.values == {"physics": "50"}


def test_a_block_that_takes_effect_after_a_timeout_is_still_lifted(site):
    site.limits.set("lab/physics", value="50")
    set_budget(site.database, 0.01, "physics")
    site.limits.before_writing = raising(CommandTimeoutError("no answer"))
    assert site.apply().problems == ["no answer"]
    site.limits.before_writing = lambda: None
    site.limits.set("lab/physics", value="0")
    set_budget(site.database, 100, "physics")
    site.apply()
    assert site.limits.values == {"physics": "50"}


def test_a_block_that_is_out_of_sight_fails_the_round_and_is_lifted_later(site):
    set_budget(site.database, 0.01, "physics")
    site.apply()
    set_budget(site.database, 100, "physics")
    site.limits.set("lab/physics", readable=False)
    assert "operator's rights" in site.apply().problems[0]
    site.limits.set("lab/physics", readable=True)
    site.apply()
    assert site.limits.values == {}


def test_why_blames_no_priority_that_was_undone(site):
    def causes_in_force():
        with site.database.read() as connection:
            outlook = read_outlook(connection, site.books.site, site.now_s)
            answer = why(connection, outlook, find_job(connection, "11", EVERYTHING), site.books.site)
        return [delay.cause for delay in answer.delays if delay.in_force]

    site.configure('budgets = {when_exhausted = "deprioritise"}')
    site.factors.positions["lab/2"] = Position(None, "bob", "biology")
    site.apply()
    set_budget(site.database, 0.01, "physics")
    site.apply()
    assert causes_in_force() == ["budget", "malus"]
    site.factors.set("lab/2", readable=False)  # It has started, and keeps its value.
    site.round().undo()
    assert causes_in_force() == []


def test_deprioritising_without_the_lever_is_said_to_do_nothing(site):
    site.configure('budgets = {when_exhausted = "deprioritise"}\nfeedback = {site_factor = false}')
    assert site.apply().notes == []
    set_budget(site.database, 0.01, "physics")
    [note] = site.apply().notes
    assert "site_factor = false" in note


def test_a_job_that_cannot_be_read_is_undone_once_it_can(site):
    site.factors.after_writing = partial(site.factors.set, "lab/11", readable=False)
    site.apply()
    site.factors.after_writing = lambda: None
    assert "lab/11" in site.round().undo().notes[0]
    assert site.factors.values.keys() == {"11"}
    site.factors.set("lab/11", readable=True)
    site.round().undo()
    assert site.factors.values == {}


def test_undo_leaves_a_cancelling_and_another_clusters_limit(site):
    def add(connection):
        for lever, target in (("cancel", "lab/5@1"), ("job_limit", "other/physics")):
            action = journal.Action(actor="a", lever=lever, target=target, old_value=None, new_value="0", reason="")
            journal.add_entry(connection, action, "intended", 0)
            journal.settle_done(connection, lever, journal.read_entries(connection, lever=lever), 0)

    site.database.write(add)
    assert site.round().undo().changes == []
    assert [entry.state for entry in site.journal()] == ["done", "done"]
    with site.database.read() as connection:
        assert journal.has_claims(connection, "job_limit")


def test_two_rounds_at_once_act_once(site):
    set_budget(site.database, 0.01, "physics")
    site.limits.before_writing = partial(time.sleep, 0.2)  # time for the other round to barge in, if it can
    threads = [threading.Thread(target=site.apply) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [entry.state for entry in site.journal(lever="job_limit")] == ["done"]


def test_no_factor_is_set_where_it_would_do_nothing(site):
    site.levers.scheduler = SchedulerSetup(no_site_factor="priority/basic")
    assert site.apply().notes == ["priority/basic"]
    assert site.factors.batches == []


def test_turning_the_lever_off_puts_the_factors_back(site):
    site.apply()
    site.configure("feedback = {site_factor = false}")
    site.apply()
    assert site.factors.values == {}


def test_a_fault_in_the_shares_or_a_file_does_not_keep_a_block(site):
    set_budget(site.database, 0.01, "physics")
    site.apply()
    before = site.factors.values
    set_budget(site.database, 100, "physics")
    site.configure('fairshare = {policy = "lost"}\nfeedback = {budget_file = "no/folder"}')
    assert len(site.apply().problems) == 2
    assert (site.limits.values, site.factors.values) == ({}, before)


def test_a_block_stays_while_the_budgets_cannot_be_worked_out(site):
    set_budget(site.database, 0.01, "physics")
    site.apply()
    site.configure('fairshare = {tree = "lost.txt"}')
    with pytest.raises(JoulebookError, match="does not exist"):
        site.apply()
    assert site.limits.values == {"physics": "0"}


def test_the_watcher_rests_from_single_jobs_after_a_refusal(site):
    site.configure('feedback = {mode = "apply"}')
    timed = Timed(site.books, site.levers, lambda: site.now_s)
    site.factors.before_writing = raising(JoulebookError("refused"))
    with pytest.raises(JoulebookError, match="refused"):
        timed.turn()
    site.factors.before_writing = lambda: None
    set_budget(site.database, 0.01, "physics")
    timed.turn()
    assert (site.limits.values, site.factors.values) == ({"physics": "0"}, {})
    site.wait(RETRY_S)
    timed.turn()
    assert len(site.factors.values) == 3


def test_the_watcher_keeps_its_pace_but_acts_at_once_on_fresh_books_and_on_a_top_up(site):
    site.configure('feedback = {mode = "apply"}')
    timed = Timed(site.books, site.levers, lambda: site.now_s)
    set_budget(site.database, 0.01, "physics")
    site.now_s += 1000
    timed.turn()
    assert site.limits.values == {}
    site.wait(1)
    timed.turn()
    assert site.limits.values == {"physics": "0"}
    set_budget(site.database, 100, "physics")
    timed.turn()
    assert site.limits.values == {}

    site.factors.positions["lab/14"] = Position(None, "bob", "biology")
    for seconds, is_set in ((59, False), (1, True)):
        site.wait(seconds)
        timed.turn()
        assert ("14" in site.factors.values) == is_set


def test_old_entries_on_jobs_expire_and_undo_still_works(site):
    set_budget(site.database, 0.01, "physics")
    site.apply()
    site.wait(91 * DAY_S)
    site.apply()
    assert [entry.lever for entry in site.journal() if entry.time_s < site.now_s] == ["job_limit"]
    site.round().undo()
    assert site.factors.values == site.limits.values == {}


def test_the_files_are_replaced_whole_and_keep_their_mode(site):
    site.configure('feedback = {priority_file = "feed.json", budget_file = "budgets"}')
    feed = site.folder / "feed.json"
    feed.write_text("old")
    feed.chmod(0o600)
    set_budget(site.database, 0.01, "science")
    set_budget(site.database, 100, "physics")
    set_budget(site.database, 100, user="bob")
    with feed.open() as reader:
        site.round().run(acts=False)
        assert reader.read() == "old"
    assert feed.stat().st_mode & 0o777 == 0o600
    assert [job["held"] for job in json.loads(feed.read_text())["jobs"]] == [True] * 3
    notices = {tuple(line.split("\t")[:2]): line for line in (site.folder / "budgets").read_text().splitlines()[1:]}
    assert notices.keys() == {("*", "science"), ("*", "physics"), ("*", "biology"), ("bob", "*")}
    assert "account science is exhausted" in notices["*", "physics"]
    assert "pending" not in notices["*", "physics"]  # Nothing is held in advise mode.


def test_a_flux_job_is_found_by_the_id_that_flux_prints(site):
    site.books.put_jobs([Job(id="6731191091817518", cluster="lab", manager="flux", state="PENDING")])
    with site.database.read() as connection:
        assert find_job(connection, "ƒuZZybuNNy", EVERYTHING).id == "6731191091817518"


def test_a_site_says_which_drift_is_worth_writing(site):
    site.apply()
    site.configure("feedback = {site_factor_max = 10050, min_change = 0}")
    assert len(site.apply().changes) == len(site.factors.values)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("table", "held"), [("", {}), ("feedback = {max_age_minutes = 30}", {"physics": "0"})])
def test_a_site_says_when_the_books_are_stale(site, table, held):
    site.configure(table)
    set_budget(site.database, 0.01, "physics")
    site.now_s += 20 * 60
    site.apply()
    assert site.limits.values == held


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("days", "is_kept"), [(1, False), (3, True), (0, True)])
def test_entries_on_single_jobs_leave_the_journal_after_the_sites_days(site, days, is_kept):
    site.configure(f"feedback = {{journal_days = {days}}}")
    site.apply()
    site.wait(2 * DAY_S)
    site.apply()
    assert any(entry.time_s < site.now_s for entry in site.journal(target="lab/11")) == is_kept


def test_a_cluster_has_its_own_priorities_and_comments(site):
    def apply(table):
        site.configure(f'clusters = [{{name = "lab", feedback = {{{table}}}}}]')
        Round(books_of(site.books, "lab"), site.levers, "test", clock=lambda: site.now_s).run(acts=True)

    comments = site.levers.lever("comment")
    comments.read = lambda targets: {target: Position(None, "alice", "physics") for target in targets}
    comments.write = comments.batches.append
    apply("site_factor = false")
    assert (site.factors.values, comments.batches) == ({}, [])
    apply("site_factor_min = 9000, admin_comment = true")
    assert min(map(int, site.factors.values.values())) >= 9000
    assert [move.value.partition("=")[0] for move in comments.batches[0]] == ["energy_j"] * 2


@pytest.mark.parametrize(("every_s", "later_s", "is_ranked"), [(10, 20, True), (100, 70, False)])
def test_the_watchers_rounds_come_at_the_sites_pace(site, every_s, later_s, is_ranked):
    site.configure(f'feedback = {{mode = "apply", every_s = {every_s}}}')
    timed = Timed(site.books, site.levers, lambda: site.now_s)
    timed.turn()
    site.factors.positions["lab/14"] = Position(None, "bob", "biology")
    site.wait(later_s)
    timed.turn()
    assert ("14" in site.factors.values) == is_ranked


def test_a_comment_waits_for_the_sites_time_after_the_jobs_end(site):
    comments = site.levers.lever("comment")
    asked = []
    comments.read = lambda targets: asked.extend(targets) or {}
    site.configure("feedback = {admin_comment = true, admin_comment_after_minutes = 90}")
    site.apply()
    assert asked == [], "they ended an hour ago"
    site.wait(31 * 60)
    site.apply()
    assert len(set(asked)) == 2
