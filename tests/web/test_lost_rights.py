"""Nothing that a person or a node holds outlives, or goes beyond, the rights that it came from."""

import json
import os
import pwd
from functools import partial

import httpx
import pytest
from msgspec.structs import replace

from joulebook.store.accounts import save_account_tree
from joulebook.store.events import add_event
from tests.managers.cases import kubernetes
from tests.support.departments import TREE, departments
from tests.support.simulated_node import every, power, sampled
from tests.support.watcher import ALONE, Watcher
from tests.web.test_events import EVENTS, events_in, write
from tests.web.test_sign_in import PROXY, SECRET, cookie, munge_socket, munged, press_sign_in, users  # noqa: F401

ME = pwd.getpwuid(os.getuid()).pw_name
EVERYONE = ["alice", "bobby", "carol"]


def stream(watcher, headers):
    return httpx.stream("GET", watcher.url + EVENTS, headers=headers, timeout=30, trust_env=False)


@pytest.mark.parametrize("restarts", [False, True])
def test_all_that_an_administrator_holds_ends_when_they_leave_admins(tmp_path, munged, joulebook, restarts):  # noqa: F811
    (tmp_path / "secret").write_text(SECRET)
    settings = f"""[watcher]\nmunge_user = {os.getuid()}\nmunge_socket = "{munged}"
[web]\nadmins = ["{ME}", "boss"]\nproxy_addresses = ["127.0.0.1"]\nproxy_secret_file = "secret"\n"""
    with departments(tmp_path, settings) as watcher:
        by_munge, by_file = (
            ["--config", watcher.config, *more] for more in (["--watcher", watcher.url], ["--db", watcher.db])
        )

        def session(*words):
            return cookie(press_sign_in(watcher, joulebook("login", *words).stdout))

        def token(*words):
            return joulebook("token", "create", "--role=admin", *words, *by_file).stdout.strip()

        (own := tmp_path / "own.token").touch(mode=0o600)
        own.write_text(token("--user", ME))
        lost = [
            session("--admin", *by_munge),
            session("--admin", *by_file),
            session("--token-file", own, *by_munge),
            {"Authorization": f"Bearer {own.read_text()}"},
            session("--user=alice", *by_munge),
        ]
        kept = [{"Authorization": f"Bearer {token(*words)}"} for words in ([], ["--user=boss"], ["--user=robot"])]
        proxied, unused = PROXY | {"X-Remote-User": ME}, joulebook("login", "--admin", *by_munge).stdout
        assert [users(watcher, one) for one in (proxied, *lost)] == [EVERYONE] * 5 + [["alice"]]
        with stream(watcher, lost[0]) as first, stream(watcher, proxied) as second:
            watcher.config.write_text(watcher.config.read_text().replace(f'"{ME}", ', ""))
            if restarts:
                watcher.stop()
                watcher.start()
            assert [users(watcher, one) for one in (proxied, *lost)] == [[], *[401] * 5]
            write(watcher, add_event, kind="alert.node", user=None, account=None, data={})
            assert [list(events_in(reply.iter_lines())) for reply in (first, second)] == [[], []]
        assert press_sign_in(watcher, unused).status_code == 401
        watcher.config.write_text("a settings file that is being edited [")
        assert [users(watcher, one) for one in (*kept, lost[0])] == [EVERYONE] * 3 + [401]


def test_a_coordinator_who_is_removed_sees_no_more_in_their_session_or_their_stream(tmp_path):
    with departments(tmp_path) as watcher, stream(watcher, session := watcher.session("user", "prof")) as reply:
        alert, events = partial(write, watcher, add_event, kind="alert.idle", data={}), events_in(reply.iter_lines())
        alert(user="alice", account="physics")
        assert (next(events)["user"], users(watcher, session)) == ("alice", ["alice", "bobby"])
        write(watcher, save_account_tree, cluster="", listed=[replace(one, coordinators=()) for one in TREE])
        alert(user="alice", account="physics")
        alert(user="prof", account="physics")
        assert (next(events)["user"], users(watcher, session)) == ("prof", [])


def test_each_node_gets_a_token_that_speaks_for_no_other_and_doctor_says_whose_it_is(tmp_path, joulebook):
    (block,) = sampled(every(10, 20), [power("node", 200)], [])
    with Watcher(tmp_path, ALONE) as watcher:
        create = partial(joulebook, "token", "create", "--role=collector", "--db", watcher.db)
        assert "any node" in create().stderr
        assert "--nodes" in create("--per-node").stderr
        tokens = dict(map(str.split, create("--nodes=n[1-1000]", "--per-node").stdout.splitlines()))
        assert len(set(tokens.values())) == 1000
        assert [watcher.post(block, tokens[node]).status_code for node in ("n1", "n2")] == [200, 403]
        (tmp_path / "node.toml").write_text(f'{ALONE}[collector]\nnode = "n1"\n[watcher]\ntoken_file = "token"')
        for node, status in (("n1", "ok"), ("n2", "error")):
            (tmp_path / "token").write_text(tokens[node])
            done = joulebook("doctor", "--config", tmp_path / "node.toml", "--watcher", watcher.url, "--format=json")
            check = json.loads(done.stdout)["checks"][-1]
            assert (check["status"], f"token for {node}" in check["detail"]) == (status, True)


def test_a_pods_token_is_put_off_and_not_believed_while_kubernetes_cannot_check_it(tmp_path, monkeypatch):
    (block,) = sampled(every(10, 20), [power("node", 200)], [])
    with kubernetes.live(tmp_path, monkeypatch) as live:  # It reviews no tokens.
        manager = f'[manager]\nkind = "kubernetes"\nrest_url = "{live.settings.manager.rest_url}"\n'
        with Watcher(tmp_path, manager + '[managers.kubernetes]\ncollector_account = "joulebook:collector"') as watcher:
            assert [watcher.post(block, token).status_code for token in ("a.pods.token", None)] == [503, 200]
            assert "tokens cannot be checked" in watcher.log
            assert "a.pods.token" not in watcher.log
