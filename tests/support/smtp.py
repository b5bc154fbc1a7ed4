"""A real SMTP server on loopback, which keeps what it is sent.

with smtp_server() as server:
    settings = Settings(mail=server.mail())  # or server.toml() in a settings file
    ...
    [received] = server.wait_for(1)
"""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from email import message_from_bytes, policy

from aiosmtpd.smtp import SMTP, AuthResult

from joulebook.core.settings.mail import Mail
from tests.support.waiting import wait_for


class Received:
    def __init__(self, envelope, session):
        self.sender, self.recipients, self.data = envelope.mail_from, list(envelope.rcpt_tos), envelope.original_content
        self.logged_in = bool(session.authenticated)
        self.message = message_from_bytes(self.data, policy=policy.default)
        self.subject = self.message["Subject"]

    @property
    def text(self):
        return self.message.get_body(("plain",)).get_content()

    @property
    def html(self):
        return self.message.get_body(("html",)).get_content()


class SmtpServer:
    def __init__(self, port):
        self.port = port
        self.received = []
        self.replies = {}  # by address, what to answer instead of taking it, as in "550 5.1.1 No such user"
        self.before_taking = None  # called with each mail; if it returns a reply, the mail is not taken

    def table(self, **more):
        plain = {"smtp_host": "127.0.0.1", "smtp_port": self.port, "smtp_security": "none", "domain": "example.org"}
        return {key: value for key, value in (plain | more).items() if value is not None}

    def mail(self, **more):
        return Mail(**self.table(**more))

    def toml(self, **more):
        return "[mail]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.table(**more).items())

    def recipients(self):
        return sorted(address for one in self.received for address in one.recipients)

    def wait_for(self, count, timeout_s=120):
        wait_for(lambda: len(self.received) >= count, lambda: f"{count} mails, and not {self.recipients()}", timeout_s)
        return list(self.received)

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if address in self.replies:
            return self.replies[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        received = Received(envelope, session)
        if self.before_taking and (reply := self.before_taking(received)):
            return reply
        self.received.append(received)
        return "250 OK"


@contextmanager
def smtp_server(*, starttls=None, tls=None, login=None, port=0):
    """`starttls` and `tls` take a server's SSLContext, and `login` the user and password that it demands."""

    def authenticate(server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login.decode(), given.password.decode()) == login, handled=False)

    options = {"hostname": "localhost", "tls_context": starttls, "require_starttls": starttls is not None}
    if login:
        options |= {"authenticator": authenticate, "auth_required": True}
    listener = socket.create_server(("127.0.0.1", port))
    handler, loop = SmtpServer(listener.getsockname()[1]), asyncio.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(handler, loop=loop, **options), sock=listener, ssl=tls)
    )
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield handler
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
