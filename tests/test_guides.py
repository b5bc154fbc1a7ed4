"""Follows the administrator's guide on a real Slurm, and then the user's guide at the site that results."""

import json
import re
from email import message_from_string, policy
from functools import partial

import pytest

from tests.support import manual, needs
from tests.support.guide_site import GuideSite
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for

ADMINISTRATORS, USERS = (needs.PROJECT / "docs" / name for name in ("administrators.md", "users.md"))
# A mail server on the cluster's own loopback, which keeps each mail as a file.
SMTP = r"""
setsid /opt/joulebook/bin/python -m aiosmtpd -n -l 127.0.0.1:25 \
    -c aiosmtpd.handlers.Mailbox inbox </dev/null &>smtp.log &
until (: </dev/tcp/127.0.0.1/25) 2>/dev/null; do kill -0 $!; sleep 0.1; done
"""
CURL = "curl -s --retry 8 --retry-connrefused --cacert /etc/joulebook/cert.pem"
WAIT_S = 240
JOB_SCRIPT = "#!/bin/sh\n#SBATCH -c 2 -t 10\nsleep 2\n"


@pytest.fixture(scope="module")
def site():
    """`printed` has what each block of the guide printed, by the block's text."""
    for name in ("curl", "openssl", "useradd", "runuser"):
        needs.program(name)
    with slurm_lab("FirstJobId=812") as lab:
        lab.wait(lab.submit("sleep 3", "-c", "2", "-J", "first"))
        lab.submit("true", "--begin=now+1day")
        site = GuideSite(lab)
        site.shell("head", "root", SMTP)
        site.printed = {}
        install, *steps = manual.blocks(ADMINISTRATORS)
        assert "pip install" in install.text
        for block in steps:
            # What the guide asks for in words.
            if block.text.startswith("# node: "):
                site.copy("node", "etc/joulebook/cert.pem")
            if block.text.startswith("# login: "):
                site.copy("login", "etc/joulebook/cert.pem", "etc/passwd", "etc/group")
            site.printed[block.text] = site.follow(block)
        site.shell("head", "root", f"{CURL} https://head:9741/healthz")
        yield site
        print(site.shell("head", "root", "tail -n 50 /run/guide/*.log"))


def printed_by(site, command):
    [said] = [said for text, said in site.printed.items() if command in text]
    return said


def page_behind(site, machine, user, said):
    """Opens the link in what `login` printed, presses its button, and returns the page that follows."""
    link = re.search(r"https://head:9741/sign-in\S+", said)[0]
    curl = f"{CURL} -fL -b cookies -c cookies -H 'Sec-Fetch-Site: same-origin'"
    return site.shell(machine, user, f"{curl} -d '' '{link}' >/dev/null; {curl} https://head:9741/jobs")


def test_the_history_is_reported_by_account(site):
    assert "Read 1 job" in printed_by(site, "joulebook import")
    assert re.search(r"^\s*physics\s+\d", printed_by(site, "report --by account"), re.MULTILINE)


def test_a_job_that_was_both_followed_and_imported_counts_once(site):
    report = json.loads(site.shell("head", "joulebook", "joulebook report --job 812 --format json 2>/dev/null"))
    assert [job["name"] for job in report["jobs"]] == ["first"]


def test_a_user_on_the_watchers_own_machine_is_answered_by_the_watcher(site):
    assert "first" in site.shell("head", "alice", "joulebook report")


def test_the_administrators_link_opens_the_dashboard(site):
    assert "first" in page_behind(site, "head", "root", printed_by(site, "login --admin"))


def test_the_one_mail_reaches_its_user(site):
    mail = message_from_string(
        site.shell("head", "root", "cat $(grep -l '^X-RcptTo: alice' inbox/new/*)"), policy=policy.default
    )
    assert mail["X-RcptTo"] == "alice@example.org"
    assert "first" in mail.get_body(("plain",)).get_content()
    assert "alice.eml" in site.shell("head", "joulebook", "ls mails")


def test_a_user_can_follow_their_guide(site):
    site.shell("login", "alice", "echo 'sum(range(10**6))' >train.py; cat >job.sh", JOB_SCRIPT)
    site.lab.wait(job := site.shell("login", "alice", "sbatch --parsable job.sh").strip(), state="COMPLETED")
    # The watcher may have met the job while it was pending or running.
    report = partial(site.shell, "login", "alice", "joulebook report --format csv")
    wait_for(report, "the job's end", WAIT_S, until=re.compile(rf"^{job},.*,COMPLETED,", re.MULTILINE).search)
    lines = [line for page in (manual.README, USERS) for line in manual.shell_lines(page) if manual.needs_a_site(line)]
    lines = [line.partition("#")[0].strip() for line in lines if not line.startswith(("make ", "pip ", "python3 "))]
    said = {line: site.shell("login", "alice", line) for line in dict.fromkeys(lines)}
    assert "first" in said["joulebook report"]
    assert "fits the budget" in said["joulebook estimate job.sh"]
    assert "physics" in said["joulebook budget show"]
    assert "first" in page_behind(site, "login", "alice", said["joulebook login"])
    assert "first" not in site.shell("login", "bob", "joulebook report")


def test_an_exhausted_budget_holds_jobs_until_the_undo(site):
    def limit():
        return site.lab.run(["sacctmgr", "-nP", "show", "assoc", "account=physics", "user=", "format=GrpJobs"]).stdout

    site.shell("head", "joulebook", "joulebook budget set physics --kwh 0.000001 --since 2026-01-01 --renews year")
    wait_for(limit, "the block", WAIT_S, until=lambda found: "0" in found.split())
    job = site.lab.submit("true")
    reason = ["squeue", "-h", "-j", job, "-o", "%r"]
    wait_for(lambda: site.lab.run(reason).stdout, "the hold", WAIT_S, until=lambda why: "AssocGrpJobsLimit" in why)
    site.shell("head", "root", "sed -i '/^mode/d' /etc/joulebook/config.toml; systemctl restart joulebook-watcher")
    site.shell("head", "joulebook", "joulebook feedback --undo")
    site.lab.wait(job, state="COMPLETED")


def test_a_nodes_token_is_for_that_node_alone(site):
    assert "token for n1." in " ".join(printed_by(site, "--now joulebook-collector").split())
    tokens = json.loads(site.shell("head", "joulebook", "joulebook token list --format json"))["tokens"]
    assert [one["nodes"] for one in tokens if one["role"] == "collector"] == site.shell(
        "head", "root", "sinfo -Nh -o %N | sort -u"
    ).split()
    assert site.shell("node", "root", "stat -c '%U %a' /etc/joulebook/collector.token") == "root 600\n"


def test_the_collector_is_heard(site):
    site.shell("node", "root", "systemctl restart joulebook-collector")  # It sends what it has when it stops.
    ask = f"{CURL} https://head:9741/api/v1/nodes"
    token = site.shell("head", "joulebook", "joulebook token create --role scheduler 2>/dev/null").strip()
    wait_for(
        lambda: json.loads(site.shell("head", "root", f"{ask} -H 'Authorization: Bearer {token}'")),
        "the collector",
        WAIT_S,
        until=lambda reply: [node["name"] for node in reply["nodes"] if node["last_heard"]] == ["n1"],
    )
