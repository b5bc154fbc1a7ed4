"""Walks every route that the app has, as everyone. A new route is held to JOB_READERS unless RULES says otherwise."""

import csv
import io
import subprocess
import sys
from functools import cache
from urllib.parse import unquote

import pytest
from fastapi.routing import iter_route_contexts

from joulebook.core.wire import BATCH_TYPE
from joulebook.web.server import create_api
from tests.support.departments import ACCOUNTS, JOB_IDS, departments, secret_of

# Each caller's role, and whose jobs they may see.
CALLERS = {
    "admin": ("admin", set(ACCOUNTS)),
    "alice": ("user", {"alice"}),
    "carol": ("user", {"carol"}),
    "prof": ("user", {"alice", "bobby"}),
    "stranger": ("user", set()),
    "collector": ("collector", set()),
    "scheduler": ("scheduler", set()),
    "nobody": (None, set()),
}
JOB_READERS = {"admin", "user"}
ANYONE = {role for role, _ in CALLERS.values()}
RULES = {
    "GET /healthz": ANYONE,
    "GET /openapi.json": ANYONE,
    "GET /static/{name}": ANYONE,
    "GET /sign-out": ANYONE,
    "POST /sign-out": ANYONE,
    # These take a secret of their own in place of a role.
    "GET /sign-in": set(),
    "POST /sign-in": set(),
    "GET /unsubscribe/{token}": ANYONE,
    "POST /unsubscribe/{token}": ANYONE,
    "GET /metrics": {"admin", "scheduler"},
    "GET /api/v1/nodes": {"admin", "user", "scheduler"},
    "GET /api/v1/carbon": {"admin", "user", "scheduler"},
    "GET /api/v1/fairshare": {"admin", "user", "scheduler"},
    "GET /api/v1/priority": {"admin", "user", "scheduler"},
    "POST /api/v1/budgets": {"admin"},
    "PUT /api/v1/budgets/{account}": {"admin"},
    "DELETE /api/v1/budgets/{account}": {"admin"},
    "PUT /api/v1/user-budgets/{user}": {"admin"},
    "DELETE /api/v1/user-budgets/{user}": {"admin"},
    "GET /api/v1/budget-changes": {"admin"},
    "GET /api/v1/power": {"admin", "user", "scheduler"},
    "POST /api/v1/power/caps": {"admin"},
    "DELETE /api/v1/power/caps/{cap_id}": {"admin"},
    "POST /api/v1/power/readings": {"admin", "collector"},
    "GET /api/v1/sender": {"admin", "collector"},
    "POST /api/v1/batches": {"admin", "collector"},
    "POST /api/v1/job-events": {"admin", "collector", "scheduler"},
}
# These tell a scheduler of every user and account.
FEEDS = {"GET /api/v1/fairshare"}
# What a route needs in order to give the most away.
QUERIES = {
    "GET /api/v1/fairshare": ["jobs=true", "jobs=true&user=carol", "jobs=true&account=chemistry"],
    "GET /api/v1/events": ["after=0&follow=false"],
    "GET /api/v1/pivot": ["by=user&by=account", "by=job&by=name", "by=name&format=csv", "by=node&by=user"],
}
ROUTES = sorted(
    f"{method} {route.path_format}"
    for route in iter_route_contexts(create_api().routes)
    for method in route.methods - {"HEAD"}
)


def path_values(user):
    """By the name of a path's parameter. A new name fails the walk until it is here."""
    own = {"job_id": JOB_IDS[user], "user": user, "account": ACCOUNTS[user]}
    return own | {"name": "site.css", "token": "x", "cap_id": "1"}


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with departments(tmp_path_factory.mktemp("watcher")) as running:
        yield running


@pytest.fixture(scope="module")
def walk(watcher):
    """Gives a route's replies to a caller, who asks for each user's jobs in each way."""

    @cache
    def headers(caller):
        role = CALLERS[caller][0]
        if caller == "prof":  # One of them is a browser.
            return watcher.session(role, caller)
        token = role and watcher.token(role, **({"user": caller} if role == "user" else {}))
        return {"Origin": watcher.url} | ({"Authorization": f"Bearer {token}"} if token else {})

    @cache
    def replies(route, caller):
        method, template = route.split()
        filters = [""]
        if method == "GET" and route not in RULES and CALLERS[caller][0] in JOB_READERS:
            filters += ["user=carol", "user=alice", "account=chemistry", f"job={JOB_IDS['carol']}"]
        paths = dict.fromkeys(template.format_map(path_values(user)) for user in ACCOUNTS)
        targets = [f"{path}?{query}&{one}" for path in paths for query in QUERIES.get(route, [""]) for one in filters]
        found = [watcher.request(method, target, "", headers(caller)) for target in targets]
        if route == "POST /sign-out":
            headers.cache_clear()
        return found

    return replies


def test_the_tables_name_only_routes_that_exist():
    assert {*RULES, *QUERIES} <= set(ROUTES)


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_admits_its_roles_alone(walk, route):
    for caller, (role, _) in CALLERS.items():
        statuses = {reply.status_code for reply in walk(route, caller)}
        assert max(statuses) < 500, caller
        if role not in RULES.get(route, JOB_READERS):
            assert statuses <= {401, 403}, caller
        elif (route, caller) != ("POST /api/v1/sign-in-links", "prof"):  # A session cannot renew itself.
            assert statuses - {401, 403}, caller


@pytest.mark.parametrize("route", ROUTES)
def test_no_reply_holds_another_users_job(walk, route):
    if route.startswith("GET") and route not in RULES:
        assert any(reply.is_success for reply in walk(route, "admin")), "the walk does not reach it: see QUERIES"
    for caller, (_, may_see) in CALLERS.items():
        hidden = [word for u in ACCOUNTS.keys() - may_see for word in (u, secret_of(u), JOB_IDS[u], ACCOUNTS[u])]
        if caller == "scheduler" and route in FEEDS:
            hidden = [word for word in hidden if word not in {*ACCOUNTS, *ACCOUNTS.values()}]
        for reply in walk(route, caller):
            asked = unquote(str(reply.url))  # A reply may repeat what it was asked.
            whole = reply.text + str(reply.headers)
            assert not [word for word in hidden if word in whole and word not in asked], f"{caller} {asked}"


@pytest.mark.parametrize("route", ["GET /api/v1/jobs", "GET /api/v1/events", "GET /api/v1/pivot"])
def test_everyone_does_see_what_is_theirs(walk, route):
    for caller, (_, may_see) in CALLERS.items():
        text = "".join(reply.text for reply in walk(route, caller))
        assert {user for user in ACCOUNTS if secret_of(user) in text} == may_see, caller


@pytest.mark.parametrize("path", ["/api/v1/jobs", "/api/v1/pivot"])
def test_sums_do_not_tell_a_hidden_user_from_one_that_does_not_exist(watcher, path):
    def differ(token):
        return watcher.get(f"{path}?user=carol", token).text != watcher.get(f"{path}?user=zelda", token).text

    assert differ(watcher.token())
    assert not differ(watcher.token("user", user="prof"))


@pytest.mark.parametrize("route", ROUTES)
def test_names_stay_text_and_every_reply_has_a_strict_policy(walk, route):
    for reply in walk(route, "admin") + walk(route, "alice") + walk(route, "nobody"):
        policy = dict(part.split(None, 1) for part in reply.headers["content-security-policy"].split(";"))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert {"'unsafe-inline'", "'unsafe-eval'", "*", "data:"}.isdisjoint(policy.get("script-src", "").split())
        assert reply.headers["x-content-type-options"] == "nosniff"
        kind = reply.headers.get("content-type", "").partition(";")[0]
        if kind == "text/html":
            assert "<img src=x" not in reply.text
        elif kind == "text/csv":
            assert not [cell for row in csv.reader(io.StringIO(reply.text)) for cell in row if cell.startswith("=")]
        if reply.is_error and route.split()[1].startswith("/api/"):
            assert (kind, reply.json()["status"]) == ("application/problem+json", reply.status_code)


def test_openapi_types_every_route_of_the_api(watcher):
    paths = watcher.get("/openapi.json").json()["paths"]
    for method, path in (route.split() for route in ROUTES if " /api/" in route):
        operation = paths[path][method.lower()]
        assert operation["description"], path
        assert operation["security"], path
        assert "application/problem+json" in operation["responses"]["default"]["content"]
        for status, response in operation["responses"].items():
            assert status != "422", f"{path} describes errors that are not problem details"
            assert all(content.get("schema") for content in response.get("content", {}).values()), path


def test_schemathesis_finds_no_server_error(watcher, tmp_path):
    # A stream that follows would never end.
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"\n[parameters]\n"query.follow" = "false"\n')
    alias = f"schemathesis.serializer.alias({BATCH_TYPE!r}, 'application/octet-stream')"
    (tmp_path / "hooks.py").write_text(f"import schemathesis\n{alias}\n")
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    options = [
        "--seed=1",
        "--max-examples=50",
        "--phases=coverage,fuzzing",
        "--suppress-health-check=all",
        "--no-color",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{watcher.url}/openapi.json", f"--checks={checks}"]
    signed = f"--header=Authorization: Bearer {watcher.token()}"
    done = subprocess.run([*command, *options, signed], cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert "Traceback" not in watcher.log
