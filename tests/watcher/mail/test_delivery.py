import socket
import ssl
import sys
import threading
from functools import partial

import pytest

from joulebook.books.books import Books
from joulebook.core.errors import SettingsError
from joulebook.core.settings import Settings, settings_from
from joulebook.core.settings.mail import Mail
from joulebook.reports.templating import Letter
from joulebook.store import mail
from joulebook.store.database import Database
from joulebook.watcher.mail.delivery import (
    FIRST_RETRY_S,
    Addresses,
    DeferredError,
    NoServiceError,
    Postman,
    RefusedError,
    read_address_file,
)
from joulebook.watcher.mail.outbox import enqueue
from joulebook.watcher.tasks import mail_tasks
from tests.support.redfish import self_signed
from tests.support.smtp import smtp_server

NOW_S = 1_800_000_000


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "mail.db") as opened:
        yield opened


@pytest.fixture
def server():
    with smtp_server() as started:
        yield started


def put(database, user, subject="Hello", **more):
    return database.write(lambda c: enqueue(c, f"test:{user}", user, Letter(subject, "Text\n.\nMore", **more), NOW_S))


def deliver(database, settings, later_s=0):
    Postman(database, Settings(mail=settings), lambda: NOW_S + later_s).turn()


def script(path, body):
    path.write_text(f"#!{sys.executable}\nimport sys\n{body}\n")
    path.chmod(0o700)
    return str(path)


def test_a_key_is_sent_once(database, server):
    assert put(database, "alice")
    deliver(database, server.mail(reply_to="Help, desk <help@example.org>"))
    assert not put(database, "alice")
    deliver(database, server.mail())
    [received] = server.received
    assert received.text.splitlines() == ["Text", ".", "More"]
    assert [one.addr_spec for one in received.message["Reply-To"].addresses] == ["help@example.org"]


def test_a_mail_is_undone_with_its_transaction(database, server):
    with pytest.raises(ZeroDivisionError):
        database.write(lambda connection: enqueue(connection, "key", "alice", Letter("Hello", "Text"), NOW_S) / 0)
    Postman(database, Settings(mail=server.mail())).turn()
    assert server.received == []


def test_nothing_is_delivered_unless_mail_is_set_up(database):
    assert [task.name for task in mail_tasks(Books(database, Settings(mail=Mail(domain="example.org"))))] == ["reports"]


def test_bad_addresses_stop_nobody_elses(database, server):
    server.replies = {"ann@example.org": "550 5.1.1 No such user", "bob@example.org": "451 4.3.0 Try later"}
    for user in ("ann", "bob", "c\r\nRCPT TO:<x@example.org>", "d e", "é", "zoe"):
        put(database, user)
    deliver(database, server.mail())
    assert server.recipients() == ["zoe@example.org"]
    server.replies = {}
    deliver(database, server.mail(), FIRST_RETRY_S - 1)
    assert server.recipients() == ["zoe@example.org"]
    deliver(database, server.mail(), FIRST_RETRY_S)
    assert server.recipients() == ["bob@example.org", "zoe@example.org"]


def test_a_second_attempt_is_the_same_mail(database, server):
    refused = []
    server.before_taking = lambda one: None if refused else refused.append(one) or "451 4.3.0 Try later"
    put(database, "alice", html="<p>Text</p>")
    deliver(database, server.mail())
    deliver(database, server.mail(), 3600)
    assert server.received[0].data == refused[0].data


def test_mail_waits_for_a_server_that_is_away_but_stale_news_does_not(database):
    with smtp_server() as gone:
        put(database, "alice", topic="reports")
        put(database, "bob")
    with pytest.raises(NoServiceError, match="Connection refused"):
        deliver(database, gone.mail())
    with smtp_server() as back:
        deliver(database, back.mail(), 5 * 86400)
    assert back.recipients() == ["alice@example.org"]


def test_unsubscribing_stops_a_mail_that_waits(database, server):
    put(database, "alice", topic="reports")
    database.write(partial(mail.set_subscribed, recipient="alice", topic="reports", subscribed=False, now_s=0))
    deliver(database, server.mail())
    assert server.received == []


@pytest.mark.parametrize("subject", ["a\r\nBcc: x@example.org", "=?utf-8?q?a=0D=0ABcc:_x@example.org?=", "é\nBcc: x"])
def test_a_subject_adds_no_header(database, server, subject):
    put(database, "alice", subject)
    deliver(database, server.mail())
    assert server.recipients() == ["alice@example.org"]
    assert "Bcc" not in server.received[0].message
    assert "\n" not in server.received[0].subject


@pytest.mark.parametrize("password", ["plain words", "mot de passé"])
def test_it_logs_in_after_starttls_to_a_server_that_it_trusts(database, tmp_path, password):
    certificate, context = self_signed(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    secret = tmp_path / "password"
    secret.write_text("wrong\n")
    put(database, "alice")
    with smtp_server(starttls=context, login=("hpc", password)) as server:
        settings = partial(server.mail, smtp_security="starttls", smtp_username="hpc", smtp_password_file=str(secret))
        with pytest.raises(NoServiceError, match="smtp_ca_file"):
            deliver(database, settings())
        with pytest.raises(NoServiceError, match="smtp_password_file"):
            deliver(database, settings(smtp_ca_file=str(certificate)))
        secret.write_text(password + "\n")
        deliver(database, settings(smtp_ca_file=str(certificate)))
    assert [one.logged_in for one in server.received] == [True]


def test_it_speaks_tls_from_the_start(database, tmp_path):
    certificate, context = self_signed(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    put(database, "alice")
    with smtp_server(tls=context) as server:
        deliver(database, server.mail(smtp_security="tls", smtp_ca_file=str(certificate)))
    assert server.recipients() == ["alice@example.org"]


def test_it_does_not_fall_back_to_plain_text(database, server):
    put(database, "alice")
    with pytest.raises(NoServiceError, match="STARTTLS"):
        deliver(database, server.mail(smtp_security="starttls"))
    assert server.received == []


def test_sendmail_gets_the_address_as_an_argument(database, tmp_path):
    kept = tmp_path / "kept"
    body = "if 'ann' in sys.argv[-1]: sys.exit(67)\n"
    body += f"print(*sys.argv[1:], sys.stdin.read(), file=open({str(kept)!r}, 'a'))"
    for user in ("-oQ/tmp", "ann", "bob"):
        put(database, user)
    deliver(database, Mail(domain="example.org", sendmail=script(tmp_path / "sendmail", body)))
    assert kept.read_text().startswith("-i -f joulebook@example.org -- bob@example.org From:")
    assert kept.read_text().count("Subject: Hello") == 1


def test_addresses_come_from_the_file_then_the_command_then_the_domain(tmp_path):
    (tmp_path / "map").write_text("User;Name;Mail\r\nann;Ann Lee;a.lee@example.net\r\n# gone\r\n", encoding="utf-16")
    body = "sys.exit(3) if sys.argv[1] == 'eve' else print('Bob <b@example.com>' * (sys.argv[1] != 'cy'))"
    command = (script(tmp_path / "ask", body),)
    find = Addresses(
        Settings(mail=Mail(address_file=str(tmp_path / "map"), address_command=command, domain="x.org"))
    ).find
    assert list(map(find, ("ann", "bob", "cy", "d@x.net"))) == [
        "a.lee@example.net",
        "b@example.com",
        "cy@x.org",
        "d@x.net",
    ]
    with pytest.raises(DeferredError, match="status 3"):
        find("eve")
    for odd in ("--help", "$(id)", "a;b", "*"):  # The command would have answered, had it been asked.
        with pytest.raises(RefusedError):
            find(odd)


@pytest.mark.parametrize("line", ["ann: a@example.org", "a@example.org,ann", '"ann\0";"a@example.org"'])
def test_an_address_file_reads_in_its_usual_forms(tmp_path, line):
    (tmp_path / "map").write_text(line)
    assert read_address_file(tmp_path / "map") == {"ann": "a@example.org"}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"domain": "@example.org"}, "follows the @"),
        ({"sender": "a@example.org\nBcc: b@example.org"}, "sender must be like"),
        ({"feedback_url": "help.example.org"}, "feedback_url must be like"),
        ({"smtp_host": "127.0.0.1"}, "someone to be from"),
        ({"smtp_username": "a", "smtp_password_file": "p", "smtp_security": "none"}, "only over TLS"),
    ],
)
def test_wrong_settings_are_named(table, said):
    with pytest.raises(SettingsError, match=said):
        settings_from({"mail": table})


@pytest.mark.parametrize(("retry_days", "recipients"), [(1, []), (10, ["alice@example.org"])])
def test_a_mail_is_given_up_after_the_sites_days(database, server, retry_days, recipients):
    put(database, "alice")
    deliver(database, server.mail(retry_days=retry_days), 2 * 86400)
    assert server.recipients() == recipients


def test_a_server_that_says_nothing_is_given_up_after_the_sites_time(database, server):
    put(database, "alice")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        # It hangs up long before the default time, which gives another error.
        hanging_up = threading.Timer(20, mute.close)
        hanging_up.start()
        with pytest.raises(NoServiceError, match="timed out"):
            deliver(database, server.mail(smtp_port=mute.getsockname()[1], timeout_s=0.05))
        hanging_up.cancel()
