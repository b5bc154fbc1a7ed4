"""An action whose outcome the database could not note, or does not know."""

import time
from functools import partial

import pytest

from joulebook.budget.priority import Wish
from joulebook.core.feedback import Position
from joulebook.core.settings import Settings, settings_from
from joulebook.reports.templating import Letter
from joulebook.store import alerts
from joulebook.store.database import Database, DiskFullError
from joulebook.store.journal import Action, add_entry
from joulebook.watcher.alerts import Webhook
from joulebook.watcher.feedback.moving import UNDER_WAY_S, Controls
from joulebook.watcher.mail.delivery import NoServiceError, Postman
from joulebook.watcher.mail.outbox import enqueue
from tests.faults.isolation import isolated, small_disk, use_up_the_log
from tests.support.feedback import MemoryLever, MemoryLevers
from tests.support.idle_jobs import webhook_server
from tests.support.smtp import smtp_server


@isolated
def test_watchers_that_start_on_a_full_disk_send_nothing_until_there_is_room(tmp_path):
    (tmp_path / "secret").touch(mode=0o600)
    (tmp_path / "secret").write_text("sesame\n")
    with (
        small_disk(16) as disk,
        Database(disk.path / "db") as database,
        smtp_server() as smtp,
        webhook_server() as web,
    ):
        table = {"webhook_url": web.url, "webhook_secret_file": str(tmp_path / "secret")}
        settings = settings_from({"mail": smtp.table(), "alerts": table})
        database.write(lambda connection: enqueue(connection, "key", "alice", Letter("News", "Text"), 0))
        database.write(lambda connection: alerts.add_webhook_call(connection, b"{}", 0))
        disk.fill()
        use_up_the_log(database)
        for sender in (Postman, Webhook) * 2:
            with pytest.raises(DiskFullError):
                sender(database, settings, lambda: 1).turn()
        disk.make_room()
        for sender in (Postman, Webhook) * 2:
            sender(database, settings, lambda: 1).turn()
        assert (len(smtp.received), len(web.calls)) == (1, 1)


def test_a_mail_that_found_no_server_is_not_in_doubt(postgres_url):
    with Database(postgres_url) as database, smtp_server() as server, smtp_server(login=("a", "b")) as refusing:
        database.write(lambda connection: enqueue(connection, "key", "alice", Letter("News", "Text"), time.time()))
        with pytest.raises(NoServiceError):
            Postman(database, Settings(mail=refusing.mail())).turn()
        Postman(database, Settings(mail=server.mail())).turn()
        assert server.recipients() == ["alice@example.org"]


def test_a_move_that_may_yet_arrive_is_not_relied_on_and_is_made_after_a_wait(postgres_url):
    levers, now_s = MemoryLevers("start_time"), 1000
    lever = levers.by_name["start_time"] = MemoryLever({"lab/11": Position(None)})
    with Database(postgres_url) as database:
        action = Action(actor="watcher", lever="start_time", target="lab/11", old_value=None, new_value="9", reason="")
        database.write(partial(add_entry, action=action, state="intended", now_s=now_s))

        def one_round(later_s):
            controls = Controls(database, levers, ["start_time"], "watcher", bool, lambda: now_s + later_s)
            mover = controls.mover("start_time")
            controls.finish(mover, mover.plan(lambda *_: Wish("9"), ""), acts=True)
            return controls.failed, lever.values

        assert one_round(UNDER_WAY_S - 1) == ({"start_time"}, {})
        assert one_round(UNDER_WAY_S) == (set(), {"11": "9"})
