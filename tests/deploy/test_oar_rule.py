"""OAR 3's admission rule, run as OAR runs it. OAR 2's is in tests/managers/oar/test_live.py."""

import json
import time

import pytest

from joulebook.reports.priority import _CONSEQUENCES
from tests.support import needs

RULES = needs.PROJECT / "deploy/oar"
JOB = {"user": "alice", "project": "physics", "queue": "default", "types": [], "hold": False}
JOB |= {"reservation_date": None, "initial_request": "oarsub ./run"}
HELD = {"hold": True, "types": ["joulebook=held"], "initial_request": "oarsub ./run -t joulebook=held"}


def budgets(policy="hold", left_s=3600, holder="*\tphysics"):
    return f"joulebook-budgets 1 {time.time() + left_s:.0f}\n{holder}\tIt is exhausted.{_CONSEQUENCES[policy]}\n"


def feed(age_s=0, stale=False, factor=0.1, user="alice"):
    computed = time.strftime("%Y-%m-%dT%H:%M:%S.123456Z", time.gmtime(time.time() - age_s))
    jobs = [{"user": user, "account": "physics", "factor": factor}]
    return json.dumps({"computed": computed, "stale": stale, "jobs": jobs})


@pytest.fixture
def changes(tmp_path):
    rule = (RULES / "90_joulebook.py").read_text().replace("/var/lib/joulebook-oar", str(tmp_path))

    def run(budgets=None, feed=None, **asked):
        for name, text in (("budgets", budgets), ("priority.json", feed)):
            (tmp_path / name).unlink(missing_ok=True)
            if text is not None:
                (tmp_path / name).write_text(text)
        before = JOB | asked
        after = dict(before)
        exec(rule.replace('low_queue = ""', 'low_queue = "low"'), {}, after)
        return {name: value for name, value in after.items() if before.get(name, ...) != value}

    return run


def test_an_exhausted_budget_holds_and_marks_a_job(changes, capsys):
    assert changes(budgets()) == HELD
    assert capsys.readouterr().out == "[ENERGY] It is exhausted. New jobs stay pending.\n"
    assert changes(budgets(holder="alice\t*")) == HELD
    assert changes(budgets(holder="bob\t*")) == changes(budgets("warn")) == {}
    assert changes(budgets(), hold=True) == changes(budgets(), reservation_date=2 * 10**9) == {}


def test_a_low_priority_changes_only_the_default_queue(changes):
    assert changes(budgets("deprioritise")) == changes(feed=feed()) == {"queue": "low"}
    assert changes(feed=feed(factor=0.5)) == changes(feed=feed(user="bob")) == changes(feed=feed(), queue="x") == {}


def test_files_that_are_missing_stale_or_damaged_change_nothing(changes):
    assert changes() == changes("", "") == changes("\0", "[1]") == changes(budgets()[:-1], feed()[:-5]) == {}
    assert changes(budgets(left_s=-60), feed(age_s=3600)) == changes(feed=feed(stale=True)) == {}


def test_the_perl_rule_knows_the_same_sentences():
    rule = (RULES / "joulebook.pl").read_text()
    assert all(_CONSEQUENCES[policy].replace(".", r"\.") + r"\z" in rule for policy in ("hold", "deprioritise"))
