"""Listens, runs the app and the timed work, and stops cleanly."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import ssl
import sys
from contextlib import closing
from functools import cache, partial
from http import HTTPStatus

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from joulebook import __version__
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.settings import Settings
from joulebook.core.settings.collector import MAX_BATCH_S
from joulebook.core.wire import BATCHES_PATH, PROBLEM_TYPE
from joulebook.io.backoff import Seldom
from joulebook.store.tokens import note_served_url
from joulebook.watcher.service import Timers
from joulebook.watcher.tasks import all_tasks
from joulebook.web.bodies import PROBLEMS, answer_errors_as_problems, described, problem_body
from joulebook.web.context import Context
from joulebook.web.headers import DATA_HEADERS, with_security_headers
from joulebook.web.routes import all_routers
from joulebook.web.routes.batches import take_batch

log = logging.getLogger(__name__)

# So that a collector keeps its connection, and shakes hands once, whatever its batch period.
_KEEP_ALIVE_S = int(MAX_BATCH_S) + 60
_REQUESTS_STOP_WAIT_S = 5
_BACKLOG = 8192
_SWITCH_INTERVAL_S = 0.0005
_FIRST_GC_THRESHOLD = 50_000
_MAX_HEAD_BYTES = 64 * 1024


def create_api() -> FastAPI:
    """Every route. They need `state.context` to answer."""
    api = FastAPI(
        title="joulebook",
        summary="Energy, carbon and waste accounting for HPC jobs",
        version=__version__,
        # FastAPI's own pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=PROBLEMS,
        telemetry={
            "tracing": False,
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "auto_configure": False,
        },
    )
    answer_errors_as_problems(api)
    for router in all_routers():
        api.include_router(router)
    api.openapi = cache(partial(described, api.openapi))  # type: ignore[method-assign]
    return api


def create_app(context: Context) -> ASGIApp:
    api = create_api()
    api.state.context = context

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Nearly every request is a batch, which needs none of FastAPI's middleware, routing and dependencies.
        if scope["type"] == "http" and scope["path"] == BATCHES_PATH and scope["method"] == "POST":
            response = await take_batch(context, scope, receive)
            response.raw_headers += DATA_HEADERS
            await response(scope, receive, send)
        else:
            await api(scope, receive, with_security_headers(send))

    return app


def _limited_protocol(timeout_s: float) -> type[asyncio.Protocol]:
    class Limited(HttpToolsProtocol):
        _request_timer: asyncio.TimerHandle | None = None
        _head_bytes: int | None = 0  # None while a body is coming

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            self._start_timer()
            if self._head_bytes is not None and len(data) > (room := _MAX_HEAD_BYTES - self._head_bytes):
                # Only the parser knows whether the head ends within the limit.
                if room > 0:
                    self.data_received(data[:room])
                if self._head_bytes == _MAX_HEAD_BYTES:
                    self._refuse(431, f"the URL and the headers are over the limit of {_MAX_HEAD_BYTES // 1024} KiB")
                elif not self.transport.is_closing():
                    self.data_received(data[room:])
                return
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            self._stop_timer()
            super().on_message_complete()
            if self.cycle is not None and self.cycle.response_complete and self.timeout_keep_alive_task is None:
                # The request was refused before its body had come, and the body cancelled the idle timer.
                self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

        def send_400_response(self, msg: str) -> None:
            self._refuse(400, "this is not an HTTP request. If it was TLS, the watcher has no tls_cert_file.")

        def _start_timer(self) -> None:
            if self._request_timer is None:
                detail = f"the request did not come in full within {timeout_s:g} s"
                self._request_timer = self.loop.call_later(timeout_s, self._refuse, 408, detail)

        def _stop_timer(self) -> None:
            if self._request_timer is not None:
                self._request_timer.cancel()
                self._request_timer = None

        def _refuse(self, status: int, detail: str) -> None:
            answered = self._head_bytes is None and self.cycle is not None and self.cycle.response_started
            if not answered and not self.transport.is_closing():
                body = problem_body(status, detail)
                head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {PROBLEM_TYPE}\r\n"
                head += "".join(f"{name.decode()}: {value.decode()}\r\n" for name, value in DATA_HEADERS)
                self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
            self.transport.close()

    return Limited


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, context: Context) -> None:
        super().__init__(config)
        self._context = context

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._context.streams.stopping.set()  # A stream of events would never end by itself.
        await super().shutdown(sockets)


def serve(books: Books, host: str, port: int) -> None:
    """Until SIGTERM or SIGINT."""
    settings = books.site.settings
    certificate, key = _tls_files(settings)
    timers = Timers(all_tasks(books), books.database)
    context = Context(books, timers)
    config = uvicorn.Config(
        create_app(context),
        http=_limited_protocol(settings.watcher.request_timeout_s),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_REQUESTS_STOP_WAIT_S,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    server = _Server(config, context)
    _adopt_uvicorns_log()

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn takes these over while it runs, and raises them again afterwards, which would end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, stop)
    with closing(_listen(host, port)) as listener, closing(timers):
        address, port = listener.getsockname()[:2]
        if certificate is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("tokens and jobs will cross the network in the clear. Set tls_cert_file under [watcher].")
        url = _url(certificate is not None, address, port)
        # For `joulebook login`. A full disk must not keep the watcher from starting, so the result is not asked for.
        reachable = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        public_url = settings.web.url or _url(certificate is not None, reachable, port)
        books.database.submit(partial(note_served_url, url=public_url)).exception()
        log.info("watcher %s keeps %s, listening on %s", __version__, books.database.name, url)
        _tune_interpreter()
        timers.start()
        server.run([listener])
        log.info("stopping")


def _url(over_tls: bool, host: str, port: int) -> str:
    return f"{'https' if over_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _tune_interpreter() -> None:
    # The writer gives up the interpreter's lock at every SQLite call. While the books are being kept on another
    # thread, it would wait the default 5 ms each time to get it back.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # What has been imported stays, and need not be searched for cycles again and again.
    gc.freeze()
    # Batches and charges make many objects that counting alone frees. By default, every 700 would start a search.
    gc.set_threshold(_FIRST_GC_THRESHOLD, *gc.get_threshold()[1:])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise JoulebookError(f"cannot listen on {host}:{port}: {cause}. Give another address with --listen.") from None


def _tls_files(settings: Settings) -> tuple[str | None, str | None]:
    """The certificate and its key, once they are known to work."""
    options = settings.watcher
    if options.tls_cert_file is None:
        return None, None
    certificate = str(settings.path(options.tls_cert_file))
    key = str(settings.path(options.tls_key_file or options.tls_cert_file))
    try:
        for path in (certificate, key):
            open(path, "rb").close()
        # The empty password keeps OpenSSL from asking for one on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise SettingsError(
            f"tls_cert_file ({certificate}) and tls_key_file ({key}) must be a PEM certificate and its own key, "
            "with no passphrase."
        ) from None
    except OSError as error:
        raise SettingsError(f"the TLS file {error.filename} cannot be read: {error.strerror}") from None
    return certificate, key


def _adopt_uvicorns_log() -> None:
    """Its warnings go where ours do, and seldom, since any stranger can cause one."""
    seldom = Seldom(60, most=20)
    logger = logging.getLogger("uvicorn.error")
    logger.handlers[:] = logging.getLogger("joulebook").handlers
    logger.propagate = False
    logger.setLevel(logging.WARNING)
    logger.addFilter(lambda record: seldom.due((record.msg, str(record.exc_info and record.exc_info[0]))))
