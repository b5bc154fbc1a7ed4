import json
import os
import pwd
import subprocess
import time
from functools import partial

import httpx
import pytest

from joulebook.io import munge
from joulebook.store.database import Database
from joulebook.store.tokens import Grant, create_link, use_link
from tests.support import needs
from tests.support.browser import chromium, tab
from tests.support.departments import departments
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher

ME = pwd.getpwuid(os.getuid()).pw_name
SECRET = "a secret that the proxy shares"
PROXY = {"X-Remote-User": "alice", "Joulebook-Proxy-Secret": SECRET}
JOBS, LINKS = "/api/v1/jobs", "/api/v1/sign-in-links"


@pytest.fixture(scope="module")
def munge_socket(tmp_path_factory):
    return tmp_path_factory.mktemp("munge") / "s"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory, munge_socket):
    folder = tmp_path_factory.mktemp("watcher")
    (folder / "secret").write_text(SECRET + "\n")
    settings = f"""
[watcher]
munge_user = {os.getuid()}
munge_socket = "{munge_socket}"
[web]
admins = ["boss"]
proxy_addresses = ["127.0.0.1"]
proxy_secret_file = "secret"
"""
    with departments(folder, settings) as running:
        yield running


@pytest.fixture
def munged(munge_socket):
    folder = munge_socket.parent
    (folder / "key").touch(mode=0o600)
    (folder / "key").write_bytes(os.urandom(128))
    files = [f"--{name}-file={folder / name}" for name in ("key", "seed", "pid", "log")]
    # --force, since a test's folder is closed to other users.
    command = [needs.program("munged"), "--foreground", "--force", f"--socket={munge_socket}", *files]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
        try:
            wait_for(munge_socket.exists, "munged")
            yield str(munge_socket)
        finally:
            daemon.terminate()


def users(watcher, headers):
    """Whose jobs these headers show, or the status of the refusal."""
    reply = watcher.get(JOBS, "", headers=headers)
    return sorted(job["user"] for job in reply.json()["jobs"]) if reply.is_success else reply.status_code


def press_sign_in(watcher, link, origin=None):
    return watcher.request("POST", link.strip().removeprefix(watcher.url), "", {"Origin": origin or watcher.url})


def cookie(reply):
    return {"Cookie": reply.headers["set-cookie"].partition(";")[0]}


def test_a_link_survives_previews_and_works_once(watcher, joulebook):
    link = joulebook("login", "--db", watcher.db, "--user", "alice").stdout.strip()
    assert link.startswith(watcher.url + "/sign-in?")
    for _ in range(2):
        preview = watcher.get(link.removeprefix(watcher.url), "")
        assert (preview.status_code, preview.headers.get("set-cookie")) == (200, None)
    reply = press_sign_in(watcher, link)
    assert "HttpOnly" in reply.headers["set-cookie"]
    assert "SameSite=lax" in reply.headers["set-cookie"]
    assert users(watcher, cookie(reply)) == ["alice"]
    again = press_sign_in(watcher, link)
    assert (again.status_code, again.headers["content-type"]) == (401, "text/html; charset=utf-8")
    stored = b"".join(path.read_bytes() for path in watcher.folder.glob("joulebook.db*"))
    assert link.rpartition("=")[2].encode() not in stored
    assert cookie(reply)["Cookie"].partition("=")[2].encode() not in stored


def test_a_browser_signs_in_and_out(watcher):
    with chromium() as browser, tab(browser, watcher.url) as opened:
        page = opened.page
        page.goto(watcher.sign_in_link("user", "bobby"))
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(watcher.url + "/")
        assert [job["user"] for job in opened.context.request.get(watcher.url + JOBS).json()["jobs"]] == ["bobby"]
        opened.open("/sign-out")
        page.get_by_role("main").get_by_role("button", name="Sign out").click()
        page.get_by_text("You are signed out").wait_for()
        assert opened.context.cookies() == []


def test_links_and_sessions_run_out_and_neither_passes_for_the_other(watcher):
    now_s, link = time.time(), partial(create_link, grant=Grant("admin", None))
    with Database(watcher.db) as database:
        old, fresh, used = (database.write(partial(link, expires_s=now_s + left_s)) for left_s in (-1, 600, 600))
        ended = database.write(partial(use_link, code=used, now_s=now_s, lasts_s=-1))
    assert press_sign_in(watcher, f"/sign-in?code={old}").status_code == 401
    assert [users(watcher, {"Cookie": f"joulebook_session={secret}"}) for secret in (fresh, ended)] == [401, 401]
    session = watcher.session()["Cookie"].partition("=")[2]
    assert press_sign_in(watcher, f"/sign-in?code={session}").status_code == 401


def test_a_session_ends_with_the_token_that_asked_for_it(watcher, joulebook):
    flags = watcher.flags("user", user="carol")
    session = cookie(press_sign_in(watcher, joulebook("login", *flags).stdout))
    assert users(watcher, session) == ["carol"]
    assert joulebook("token", "revoke", "--db", watcher.db, *flags[2:]).returncode == 0
    assert users(watcher, session) == 401


def test_an_administrator_can_end_a_users_sessions(watcher, joulebook):
    ended, kept = watcher.session("user", "bobby"), watcher.session("user", "alice")
    assert joulebook("token", "sign-out", "bobby", "--db", watcher.db).returncode == 0
    assert (users(watcher, ended), users(watcher, kept)) == (401, ["alice"])


def test_an_administrator_cannot_take_anothers_name_and_keep_their_powers(watcher):
    ada = watcher.token("admin", user="ada")
    asked = ("?admin=true&user=alice", "?admin=true&user=ada", "?user=alice")
    assert [watcher.request("POST", LINKS + query, ada).status_code for query in asked] == [403, 201, 201]


def test_a_link_never_sees_more_than_who_asked_for_it(watcher):
    alice = watcher.token("user", user="alice")
    assert [watcher.request("POST", LINKS + q, alice).status_code for q in ("?admin=true", "?user=carol")] == [403] * 2
    assert watcher.request("POST", LINKS, "", watcher.session()).status_code == 403
    link = watcher.request("POST", LINKS + "?user=prof").json()["url"]
    assert users(watcher, cookie(press_sign_in(watcher, link))) == ["alice", "bobby"]


@pytest.mark.parametrize(
    "source",
    [{}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_changes_come_only_from_the_watchers_own_pages(watcher, source):
    session = {"Cookie": watcher.session()["Cookie"]}
    post = partial(watcher.request, "POST", token="", json={"job": "1", "event": "end"})
    for signed in (session, PROXY | {"X-Remote-User": "boss"}):
        assert post("/api/v1/job-events", headers=signed | source).status_code == 403
        assert post("/api/v1/job-events", headers=signed | {"Origin": watcher.url}).status_code == 202
    assert post(watcher.sign_in_link().removeprefix(watcher.url), headers=source).status_code == 403
    assert post("/sign-out", headers=session | source).status_code == 403
    assert len(users(watcher, session)) == 3
    assert post("/sign-out", headers=session | {"Sec-Fetch-Site": "same-origin"}).status_code == 200
    assert users(watcher, session) == 401


def test_a_proxy_needs_its_address_and_its_secret(watcher):
    assert users(watcher, PROXY) == ["alice"]
    assert users(watcher, PROXY | {"Authorization": "Basic eDp5"}) == ["alice"]
    assert len(users(watcher, PROXY | {"X-Remote-User": "boss"})) == 3
    assert users(watcher, {"X-Remote-User": "boss"}) == 401
    assert users(watcher, PROXY | {"Joulebook-Proxy-Secret": SECRET[:-1]}) == 401
    with httpx.Client(trust_env=False) as client:
        assert client.get(watcher.url + JOBS, headers=[("X-Remote-User", "boss"), *PROXY.items()]).status_code == 401
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), trust_env=False) as client:
        assert client.get(watcher.url + JOBS, headers=PROXY | {"X-Forwarded-For": "127.0.0.1"}).status_code == 401
    assert "from 127.0.0.2 is not believed" in watcher.log
    assert SECRET[:-1] not in watcher.log


def test_the_proxy_and_munge_are_off_by_default(tmp_path):
    with Watcher(tmp_path, ALONE) as plain:
        assert users(plain, PROXY) == users(plain, PROXY | {"Joulebook-Proxy-Secret": ""}) == 401
        assert "takes no MUNGE" in plain.get(JOBS, "", headers={"Authorization": "MUNGE x"}).text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('[web]\nproxy_addresses = ["127.0.0.1"]', "needs both"),
        ('[web]\nproxy_addresses = ["head"]\nproxy_secret_file = "short"', "'head' is not like"),
        ('[web]\nproxy_addresses = ["::1"]\nproxy_secret_file = "short"', "under 16 characters"),
        (f"[watcher]\nmunge_user = {os.getuid() + 1}", "could read no credential"),
    ],
)
def test_unsafe_settings_stop_the_watcher(tmp_path, joulebook, settings, words):
    (tmp_path / "short").write_text("hunter2")
    (config := tmp_path / "config.toml").write_text(ALONE + settings)
    done = joulebook("serve", "--config", config, "--db", tmp_path / "db", "--listen", "127.0.0.1:0", timeout=120)
    assert done.returncode != 0
    assert words in done.stderr


def test_with_munge_commands_need_no_token(watcher, munged, joulebook):
    flags = ["--config", watcher.config, "--watcher", watcher.url]
    done = joulebook("login", *flags)
    assert f"sign in as {ME}." in done.stderr
    assert users(watcher, cookie(press_sign_in(watcher, done.stdout))) == []
    assert "only an administrator" in joulebook("login", "--admin", *flags).stderr
    assert json.loads(joulebook("report", "--format", "json", *flags).stdout)["jobs"] == []


def test_a_credential_works_once_for_one_route_and_one_uid(watcher, munged):
    payload = munge.request_payload("GET", JOBS)

    def answer(credential):
        return watcher.get(JOBS, "", headers={"Authorization": f"MUNGE {credential}"})

    credential = munge.encode(payload, os.getuid(), munged)
    assert answer(credential).status_code == 200
    assert "Replayed" in answer(credential).json()["detail"]
    unrestricted = subprocess.check_output([needs.program("munge"), "-S", munged, "-s", payload], text=True).strip()
    others = [munge.encode(payload, os.getuid() + 1, munged), munge.encode(b"other", os.getuid(), munged)]
    assert [answer(one).status_code for one in (unrestricted, *others, "MUNGE:AAAA:", "x")] == [401] * 5


def test_without_munged_both_sides_say_so(watcher, joulebook):
    assert users(watcher, {"Authorization": "MUNGE MUNGE:AAAA:"}) == 503
    assert "Check that munged runs" in joulebook("login", "--config", watcher.config, "--watcher", watcher.url).stderr


def test_a_site_sets_how_long_links_and_sessions_last_and_which_header_its_proxy_sends(tmp_path, joulebook):
    (tmp_path / "secret").write_text(SECRET)
    table = 'link_s = 900\nsession_s = 77\nproxy_addresses = ["127.0.0.1"]\nproxy_secret_file = "secret"'
    with Watcher(tmp_path, f'{ALONE}[web]\n{table}\nproxy_user_header = "X-Who"') as watcher:
        assert (users(watcher, PROXY), users(watcher, PROXY | {"X-Who": "alice"})) == (401, [])
        before_s = time.time()
        late, used = (watcher.request("POST", LINKS + "?user=alice").json()["url"] for _ in range(2))
        assert "Max-Age=77" in press_sign_in(watcher, used).headers["set-cookie"]
        with Database(watcher.db) as database:
            use = partial(use_link, code=late.rpartition("=")[2], lasts_s=1)
            assert database.write(partial(use, now_s=before_s + 890))
