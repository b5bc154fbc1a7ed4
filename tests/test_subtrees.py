"""An account means its subtree, wherever it is named."""

import csv
import io
import json
from functools import partial

import pytest

import joulebook as package
from joulebook.cli.main import main
from joulebook.core.accounts import AccountTree, Association
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.settings import Settings
from joulebook.managers import lookup
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from tests.support.watcher import ALONE, Watcher

# optics is below physics on east alone, and south has no tree.
PARENTS = {
    "east": {"science": "root", "physics": "science", "optics": "physics", "arts": "root"},
    "west": {"science": "root", "physics": "science", "optics": "arts", "arts": "root"},
}
TREES = {
    cluster: [Association(account=name, parent=parent, cluster=cluster) for name, parent in own.items()]
    for cluster, own in PARENTS.items()
}
JOBS = {
    "9001": ("east", "physics", "ann"),
    "9002": ("east", "optics", "bob"),
    "9003": ("west", "optics", "cy"),
    "9004": ("west", "physics", "dee"),
    "9005": ("south", "optics", "eve"),
    "9006": ("east", "", "fay"),
}
MEANS = {
    "science": {"9001", "9002", "9004", "9005"},
    "arts": {"9003", "9005"},
    "optics": {"9002", "9003", "9005"},
    "root": set(JOBS),
    "nobody": set(),
}
each_account = pytest.mark.parametrize(("account", "ids"), MEANS.items())


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    path = tmp_path_factory.mktemp("listing") / "jobs.txt"
    rest = "COMPLETED|2026-03-02T10:00:00|2026-03-02T10:00:00|2026-03-02T11:00:00|01:00:00|4|1|02:00:00"
    rows = ["|".join((job_id, *own, rest)) for job_id, own in JOBS.items()]
    header = "JobID|Cluster|Account|User|State|Submit|Start|End|Elapsed|AllocCPUS|NNodes|TotalCPU"
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.fixture(scope="module")
def with_tree_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    rows = [f"{one.cluster}|{one.account}||{one.parent}|1" for tree in TREES.values() for one in tree]
    (folder / "tree.txt").write_text("\n".join(["Cluster|Account|User|ParentName|Share", *rows]) + "\n")
    (folder / "site.toml").write_text(ALONE + '[fairshare]\ntree = "tree.txt"\n')
    return folder / "site.toml"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory, listing):
    running = Watcher(tmp_path_factory.mktemp("watcher"), ALONE)
    assert main(["import", str(listing), "--db", str(running.db), "--config", str(running.config)]) == 0
    with Database(running.db) as database:
        for cluster, tree in TREES.items():
            database.write(partial(save_account_tree, cluster=cluster, listed=tree))
    with running:
        yield running


@pytest.fixture
def output(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return run


def ids_of(document):
    return {job["id"] for job in document["jobs"]}


def users_of(ids):
    return {JOBS[job_id][2] for job_id in ids}


@each_account
def test_files_are_filtered_by_the_tree_that_the_settings_name(output, listing, with_tree_file, account, ids):
    report = output("report", listing, "--config", with_tree_file, "--account", account, "--format", "json")
    assert ids_of(json.loads(report)) == ids
    assert set(package.read_jobs(listing, config=with_tree_file, account=account)["id"]) == ids


@each_account
def test_the_commands_use_the_stored_trees(output, watcher, account, ids):
    for source in (["--db", watcher.db], watcher.flags()):
        flags = [*source, "--config", watcher.config, "--account", account]
        assert ids_of(json.loads(output("report", *flags, "--format", "json"))) == ids
        assert {row["id"] for row in csv.DictReader(io.StringIO(output("export", *flags)))} == ids
        shares = json.loads(output("fairshare", *flags, "--format", "json"))["shares"]
        assert {share["user"] for share in shares} == users_of(ids)


@each_account
def test_so_do_the_api_the_jobs_page_and_the_pivot(watcher, account, ids):
    assert ids_of(watcher.get(f"/api/v1/jobs?account={account}").json()) == ids
    page = watcher.get(f"/jobs?account={account}").text
    assert {job_id for job_id in JOBS if f"/jobs/{job_id}" in page} == ids
    for others in ("", "&by=day", "&by=name"):  # Each is read from another table.
        columns = watcher.get(f"/api/v1/pivot?by=user{others}&account={account}").json()["columns"]
        assert set(columns[0]["values"]) == users_of(ids)


@pytest.mark.parametrize("account", ["science", "root"])
def test_a_parent_account_shows_nobody_more_than_they_may_see(watcher, account):
    bob = watcher.token("user", user="bob")
    assert ids_of(watcher.get(f"/api/v1/jobs?account={account}", bob).json()) == {"9002"}
    assert watcher.get(f"/api/v1/pivot?by=user&account={account}", bob).json()["columns"][0]["values"] == ["bob"]
    assert [one["user"] for one in watcher.get(f"/api/v1/fairshare?account={account}", bob).json()["shares"]] == ["bob"]


def test_without_a_tree_a_name_that_matches_nothing_is_explained(joulebook, listing, tmp_path):
    (tmp_path / "site.toml").write_text(ALONE)
    flags = ["--config", tmp_path / "site.toml", "--account", "science,optics", "--format", "json"]
    done = joulebook("report", listing, *flags)
    assert ids_of(json.loads(done.stdout)) == MEANS["optics"]
    assert "no job has the account science, and no tree says what is below it" in done.stderr


@pytest.mark.parametrize(("cluster", "accounts"), [("east", ("optics", "physics")), ("far", ("physics",))])
def test_the_local_managers_tree_holds_only_for_a_listing_of_its_cluster(monkeypatch, cluster, accounts):
    monkeypatch.setattr(lookup, "manager_tree", lambda settings: TREES["east"])
    listing = Listing([Job(id="1", cluster=cluster, account="physics")])
    assert lookup.with_local_subtrees(JobQuery(accounts=("physics",)), Settings(), listing).accounts == accounts


def test_a_path_never_crosses_from_one_clusters_tree_to_anothers():
    tree = [Association(account="b", parent="a", cluster="x"), Association(account="c", parent="b", cluster="y")]
    assert AccountTree(tree).subtree("a").accounts == {"a", "b"}


@pytest.mark.parametrize("account", ["science", "arts"])
@pytest.mark.parametrize("since", ["2026-03-01", "2026-03-02T09:00"])  # whole days, and a part of one
def test_a_budget_counts_the_jobs_that_its_account_reports(output, watcher, account, since):
    flags = ["--db", watcher.db, "--config", watcher.config]
    period = ["--since", since, "--until", "2026-04-01"]
    output("budget", "set", account, "--kwh", "100", *period, *flags)
    (budget,) = json.loads(output("budget", "show", account, "--format", "json", *flags))["budgets"]
    output("budget", "delete", account, *period, *flags)
    totals = json.loads(output("report", "--account", account, "--format", "json", *flags))["totals"]
    assert budget["used_kwh"] * 3.6e6 == pytest.approx(totals["facility_energy_j"])
