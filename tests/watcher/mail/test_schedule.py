import re
import threading
import time
from datetime import UTC
from functools import partial

import pytest

from joulebook.books.reports import build_report
from joulebook.core.accounts import Association
from joulebook.core.settings.mail import Mail
from joulebook.reports.mail.records import Period, last_whole_period
from joulebook.store import mail
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from joulebook.watcher.mail.delivery import Postman
from joulebook.watcher.mail.edition import Schedule
from tests.support.mail_site import DAY_S, SITE_TOML, WEEK, job, settings_with, store_jobs, usual_jobs
from tests.support.smtp import smtp_server
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

DUE_S = WEEK.until_s + 7 * 3600
EVERYONE = ["alice@example.org", "bob@example.org", "carol@example.org"]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "mail.db") as opened:
        yield opened


@pytest.fixture
def server():
    with smtp_server() as started:
        yield started


def run_at(now_s, database, server, stopping=bool, **more):
    """As a watcher that has just been started."""
    settings = settings_with(**server.table(**{"settle_s": 0} | more))
    Schedule(database, settings, lambda: now_s).turn(stopping)
    Postman(database, settings, lambda: now_s).turn()


def test_a_week_is_mailed_once_from_its_hour_on(database, server):
    store_jobs(database, [one for one in usual_jobs() if one.start_s > WEEK.since_s])
    run_at(DUE_S - 1, database, server)
    run_at(DUE_S, database, server, settle_s=600)
    assert server.received == []
    for now_s in (DUE_S, DUE_S, DUE_S + 6 * DAY_S, DUE_S - 30 * DAY_S, DUE_S):
        run_at(now_s, database, server)
        assert server.recipients() == EVERYONE


@pytest.mark.slow
def test_an_outage_ends_in_one_mail_and_every_period_is_kept(database, server):
    store_jobs(database, [job(week, "alice", "a", 7 * week, use=0.25) for week in range(4)])
    run_at(DUE_S, database, server)
    run_at(DUE_S + 23 * DAY_S, database, server)
    assert [one.subject for one in server.received] == [
        "Your jobs on lab, 9 to 15 Mar 2026: 1.80 kWh, 1 change worth making",
        "Your jobs on lab, 16 Mar to 5 Apr 2026: 5.40 kWh, 1 change worth making",
    ]
    with database.read() as connection:
        kept = mail.kept_periods(connection, "alice")
    assert {Period(WEEK.since_s + 7 * DAY_S * week, WEEK.until_s + 7 * DAY_S * week) for week in range(4)} < set(kept)


@pytest.mark.slow
def test_a_period_that_was_begun_is_finished_however_late(database, server):
    store_jobs(database, usual_jobs())
    run_at(DUE_S, database, server, iter([False, True]).__next__)
    assert server.recipients() == EVERYONE[:1]
    for _ in range(2):
        run_at(DUE_S + 8 * DAY_S, database, server)
    assert server.recipients() == EVERYONE


def test_reports_are_kept_without_mail(database):
    store_jobs(database, usual_jobs())
    settings = settings_with(settle_s=0)
    Schedule(database, settings, lambda: DUE_S).turn()
    with database.read() as connection:
        assert mail.due_keys(connection, DUE_S) == []
        assert mail.kept_users(connection, WEEK) == ["alice", "bob", "carol"]
        assert mail.kept_report(connection, "alice", WEEK) == build_report(connection, settings, "alice", WEEK)


def test_a_killed_watcher_neither_repeats_nor_drops_a_mail_and_its_link_works(tmp_path, server):
    week, users = last_whole_period(time.time(), Mail(), UTC), [f"user{number:02}" for number in range(12)]
    table = server.toml(settle_s=0, hour=0) + '\n[web]\nurl = "https://energy.example.org"\n'
    watcher = Watcher(tmp_path, SITE_TOML + table)
    with Database(watcher.db) as database:
        store_jobs(database, [job(number, user, "a", 1, week=week) for number, user in enumerate(users)])
    killed, started = threading.Event(), threading.Event()

    def kill_at_the_sixth(_):
        if len(server.received) == 5 and not killed.is_set():
            started.wait(120)
            watcher.kill()
            killed.set()
            return "451 4.3.0 Not taken"
        return None

    server.before_taking = kill_at_the_sixth
    with watcher:
        started.set()
        assert killed.wait(120), watcher.log
        watcher.start()
        server.wait_for(len(users))
        message = server.received[0].message
        assert message["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
        url = message["List-Unsubscribe"].strip("<>")
        assert f'href="{url}"' in server.received[0].html and url in server.received[0].text
        check_unsubscribing(watcher, url.removeprefix("https://energy.example.org"))
        with Database(watcher.db) as database:

            def is_done():
                with database.read() as connection:
                    return mail.last_issued(connection).is_whole and not mail.due_keys(connection, 2**40)

            wait_for(is_done)
    assert server.recipients() == [f"{user}@example.org" for user in users]


def check_unsubscribing(watcher, path):
    def button():
        return re.search(r'action="(.*?)">\s*<button.*?>(.*?)<', watcher.request("GET", path).text).groups()

    assert button()[1] == button()[1] == "Unsubscribe"
    for wrong in (path[:-1], path[:-2] + "AA", path[:14], "/unsubscribe/é"):
        assert watcher.request("POST", wrong).status_code == 404
    assert button()[1] == "Unsubscribe"
    assert watcher.request("POST", path, data={"List-Unsubscribe": "One-Click"}).status_code == 200
    action, label = button()
    assert label == "Subscribe again"
    assert "subscribed again" in watcher.request("POST", path + action).text
    assert button()[1] == "Unsubscribe"


def test_the_sites_news_is_in_each_report(database, server, tmp_path):
    (tmp_path / "news.txt").write_text("New GPUs\nhave come.\n\nAsk for them.")
    store_jobs(database, usual_jobs())
    run_at(DUE_S, database, server, news_file=str(tmp_path / "news.txt"))
    assert ["New GPUs have come." in one.text and "Ask for them." in one.html for one in server.received] == [True] * 3


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("table", "others"), [({}, ["prof@example.org"]), ({"coordinators": False}, [])])
def test_coordinators_get_a_digest_unless_the_site_says_no(database, server, table, others):
    store_jobs(database, usual_jobs())
    tree = [Association(account="physics", cluster="lab", parent="root", coordinators=("prof",))]
    database.write(partial(save_account_tree, cluster="lab", listed=tree))
    run_at(DUE_S, database, server, **table)
    assert server.recipients() == EVERYONE + others


def test_a_report_comes_from_the_sites_sender_and_links_to_its_form(database, server):
    store_jobs(database, usual_jobs())
    run_at(DUE_S, database, server, sender="HPC <hpc@example.net>", feedback_url="https://help.example.org/form")
    first = server.received[0]
    assert (first.sender, first.message["From"]) == ("hpc@example.net", "HPC <hpc@example.net>")
    assert 'href="https://help.example.org/form"' in first.html
