import json

import pytest

from tests.support.browser import chromium, tab
from tests.support.departments import JOB_IDS, departments, job_name
from tests.support.waiting import wait_for

PATH = "/api/v1/fairshare"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with departments(tmp_path_factory.mktemp("watcher"), "[fairshare]\nhalf_life_days = 0\n") as running:
        yield running


@pytest.mark.parametrize(
    ("role", "user", "users"),
    [
        ("admin", None, {"alice", "bobby", "carol"}),
        ("scheduler", None, {"alice", "bobby", "carol"}),
        ("user", "prof", {"alice", "bobby"}),
        ("user", "carol", {"carol"}),
        ("user", "stranger", set()),
    ],
)
def test_each_caller_gets_their_own_rows(watcher, role, user, users):
    shares = watcher.get(f"{PATH}?jobs=true", watcher.token(role, **({"user": user} if user else {}))).json()["shares"]
    assert {one["user"] for one in shares} == users
    named = {job["id"] for one in shares for job in one["jobs"]}
    assert named == {JOB_IDS[name] for name in users if role != "scheduler"}


def test_a_poll_gets_no_body_while_the_answer_stands(watcher):
    token = watcher.token("scheduler")

    def poll_again():
        tag = watcher.get(PATH, token).headers["etag"]
        return watcher.get(PATH, token, headers={"If-None-Match": tag}).status_code == 304

    wait_for(poll_again)
    assert watcher.get(PATH, token, headers={"If-None-Match": '"old"'}).status_code == 200


def test_the_command_gives_the_same_through_the_watcher(watcher, joulebook):
    remote, local = (
        json.loads(joulebook("fairshare", *flags, "--format", "json", "--config", watcher.config).stdout)["shares"]
        for flags in (watcher.flags(), ["--db", watcher.db])
    )
    assert len(remote) == 3
    assert remote == local


def test_the_page_explains_a_users_factor_and_leads_to_the_job(watcher):
    signed = {"Authorization": f"Bearer {watcher.token('user', user='alice')}"}
    with chromium() as browser, tab(browser, watcher.url, extra_http_headers=signed) as opened:
        opened.open("/fairshare")
        text = opened.page.inner_text("main")
        assert "alice in physics" in text
        assert job_name("alice") in text
        assert opened.page.locator("#shares tbody tr").count() == 1
        assert (
            opened.page.get_by_role("link", name=JOB_IDS["alice"])
            .get_attribute("href")
            .endswith(f"jobs/{JOB_IDS['alice']}")
        )
