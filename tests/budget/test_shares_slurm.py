"""The factors beside those of a real Slurm, for the usage that it has counted itself."""

import io
import json
import sys

import pytest

from joulebook.budget.fairshare.factors import Classic, FairTree, Tree
from joulebook.managers.slurm.associations import EXPORT_COMMAND, read_associations
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for

# Beside root, and science with alice in physics and bob in biology.
TREE = """
add account arts fairshare=7
add account music parent=arts fairshare=3
add account dance parent=arts fairshare=parent
add account tango parent=dance fairshare=11
add account quiet1,quiet2 fairshare=2
add account empty fairshare=5
add account barred fairshare=0
add user alice account=music fairshare=5
add user bob account=music fairshare=parent
add user cy,di account=music fairshare=2
add user alice account=dance fairshare=13
add user alice account=tango fairshare=1
add user bob account=tango fairshare=17
add user ed account=tango fairshare=0
add user bob account=physics fairshare=19
add user fay,gus account=quiet1
add user hal account=quiet2
add user ida account=barred
modify account physics set fairshare=23
"""
JOBS = [
    *(("alice", account) for account in ("physics", "music", "dance", "tango")),
    *(("bob", account) for account in ("physics", "biology", "music", "tango")),
]


@pytest.fixture(scope="module")
def lab():
    with slurm_lab("PriorityDecayHalfLife=0\nPriorityUsageResetPeriod=NONE") as lab:
        lab.run(["sacctmgr", "-iQ"], input=TREE.lstrip() + "exit\n")
        lab.wait(*(lab.submit("sleep 2", "-A", account, "--mem=100", user=user) for user, account in JOBS))
        yield lab


def sshare(lab):
    """Each user's usage and factor."""
    rows = lab.run(["sshare", "-anP", "-o", "User,Account,RawUsage,FairShare"]).stdout.splitlines()
    cells = (row.split("|") for row in rows)
    return {
        (user, account.strip()): (float(used), float(factor or "nan")) for user, account, used, factor in cells if user
    }


def restart_controller(lab):
    lab.run(["scontrol", "shutdown", "slurmctld"])
    wait_for(lambda: lab.run(["pgrep", "-x", "-r", "R,S,D", "slurmctld"], check=False).returncode, "slurmctld to stop")
    lab.run(["sh", "-c", "slurmctld </dev/null >/dev/null 2>&1"])
    wait_for(lambda: lab.run(["sshare"], check=False).returncode == 0, "slurmctld to answer")


def assert_same_factors(lab, algorithm):
    listed = read_associations(io.BufferedReader(io.BytesIO(lab.run(EXPORT_COMMAND.split()).stdout.encode())), "assoc")
    # Slurm works its factors out when it starts, and then once a minute.
    restart_controller(lab)

    def both():
        theirs = sshare(lab)
        tree = Tree(listed, {member: used for member, (used, _) in theirs.items()})
        return {member: algorithm(tree).factor(leaf) for member, leaf in tree.leaves.items()}, theirs

    def agree(found):
        ours, theirs = found
        return ours == pytest.approx({member: factor for member, (_, factor) in theirs.items()}, abs=1e-6)

    ours, theirs = wait_for(both, "the factors to agree", 75, until=agree)
    assert {member for member, (used, _) in theirs.items() if used} == set(JOBS)
    return ours


def test_fair_tree_ranks_as_sshare_does(lab):
    factors = assert_same_factors(lab, FairTree)
    assert len(factors) == 16
    assert factors["root", "root"] == factors["fay", "quiet1"] == factors["hal", "quiet2"] == 1
    assert factors["bob", "music"] == factors["cy", "music"] > factors["alice", "music"]
    assert factors["ida", "barred"] == 1 / 16


def test_with_no_other_tree_the_command_asks_the_local_slurm(lab):
    (lab.dir / "jobs.txt").write_text(lab.run(["sacct", "-aP", "-o", "JobID,User,Account,Start,Elapsed,NCPUS"]).stdout)
    command, database = [sys.executable, "-m", "joulebook"], ["--db", "/run/lab/books.db"]
    lab.run([*command, "import", "/run/lab/jobs.txt", *database])
    found = json.loads(lab.run([*command, "fairshare", *database, "--format", "json"]).stdout)
    assert (found["tree"], len(found["shares"])) == ("manager", 16)
    assert {(one["user"], one["account"]) for one in found["shares"] if one["usage_j"]} == set(JOBS)


def test_the_classic_formula_gives_what_sshare_does(lab):
    with (lab.dir / "etc" / "slurm.conf").open("a") as conf:
        conf.write("PriorityFlags=NO_FAIR_TREE\n")
    assert len(set(assert_same_factors(lab, Classic).values())) > 6
