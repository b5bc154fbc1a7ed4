"""A real watcher, in a process of its own on a free port.

with Watcher(tmp_path, "[site]\\npue = 1.2") as watcher:
    watcher.get("/api/v1/jobs").json()
    subprocess.Popen([*JOULEBOOK, "collect", *watcher.flags("collector")])
"""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import httpx
import psutil

from joulebook.core.codec import encode_block
from joulebook.core.wire import sign_in_link
from joulebook.store.database import Database
from joulebook.store.tokens import Grant, create_link, create_token
from tests.support import needs
from tests.support.waiting import wait_for

JOULEBOOK = [sys.executable, "-m", "joulebook"]
ALONE = '[manager]\nkind = "none"\n'  # the settings of a watcher that follows no manager


def _is_serving(process):
    with suppress(psutil.NoSuchProcess):  # The watcher's own commands come and go.
        return process.cmdline()[: len(JOULEBOOK) + 1] == [*JOULEBOOK, "serve"]


class Watcher:
    """`prefix` is a command to run it under. `get` and `post` reach it only if it shares the test's network."""

    def __init__(self, folder, settings="", *, prefix=(), env=None, db=None, listen="127.0.0.1:0", verify=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.db = db or folder / "joulebook.db"
        self.config = folder / "watcher.toml"
        self.config.write_text(settings)
        self.url = self.process = None
        self._log = folder / "watcher.log"
        self._prefix, self._env, self._listen = list(map(str, prefix)), env, listen
        self._token_files = {}
        self._client = httpx.Client(timeout=60, trust_env=False, verify=verify)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self._client.close()

    def start(self):
        """After a stop or a kill, it comes back on the same port."""
        needs.server("a watcher")
        known = len(self.log)
        self.process = self._launch(["serve", "--config", self.config, "--db", self.db, "--listen", self._listen])

        def listening():
            assert self.process.poll() is None, f"the watcher has exited:\n{self.log[known:]}"
            return re.search(r"listening on (https?://(\S+))\n", self.log[known:])

        try:
            self.url, self._listen = wait_for(listening, lambda: f"the watcher:\n{self.log}", 120).groups()
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self._signal(signal.SIGTERM)
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        self._signal(signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def token(self, role="admin", **limits):
        """`limits` are user, nodes and expires_s. The same arguments give the same token."""
        return self.token_file(role, **limits).read_text().strip()

    def token_file(self, role="admin", **limits):
        key = (role, *sorted(limits.items()))
        if key not in self._token_files:
            path = self._token_files[key] = self.folder / f"{role}-{len(self._token_files)}.token"
            path.touch(mode=0o600)
            with Database(self.db) as database:
                path.write_text(database.write(partial(create_token, role=role, now_s=time.time(), **limits)) + "\n")
        return self._token_files[key]

    def flags(self, role="admin", **limits):
        return ["--watcher", self.url, "--token-file", str(self.token_file(role, **limits))]

    def sign_in_link(self, role="admin", user=None):
        """A browser opens it, and presses the button "Sign in"."""
        with Database(self.db) as database:
            code = database.write(partial(create_link, grant=Grant(role, user), expires_s=time.time() + 600))
        return sign_in_link(self.url, code)

    def session(self, role="admin", user=None):
        """The headers of a signed-in browser on one of the watcher's pages. Send them with the token ""."""
        reply = self.request("POST", self.sign_in_link(role, user).removeprefix(self.url), "", {"Origin": self.url})
        return {"Cookie": reply.headers["set-cookie"].partition(";")[0], "Origin": self.url}

    def request(self, method, path, token=None, headers=None, **options):
        """With an administrator's token, unless another is given. "" sends none."""
        token = self.token() if token is None else token
        signed = {"Authorization": f"Bearer {token}"} if token else {}
        self._client.cookies.clear()
        return self._client.request(method, self.url + path, headers=signed | (headers or {}), **options)

    def get(self, path, token=None, **options):
        return self.request("GET", path, token, **options)

    def post(self, block, token=None, **options):
        """Sends a block, or any other content, as a collector does."""
        content = encode_block(block) if hasattr(block, "times_ms") else block
        token = self.token("collector") if token is None else token
        return self.request("POST", "/api/v1/batches", token, content=content, **options)

    def _launch(self, words):
        with self._log.open("a") as log:
            command = [*self._prefix, *JOULEBOOK, *words]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env)

    def _signal(self, number):
        if self.process.poll() is not None:
            return
        # A prefix such as `nsenter --pid` forks, and passes on no signal.
        family = [psutil.Process(self.process.pid)]
        with suppress(psutil.NoSuchProcess):
            family += family[0].children(recursive=True) if self._prefix else []
            next(filter(_is_serving, family), family[0]).send_signal(number)
