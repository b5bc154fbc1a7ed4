"""A name that a submitter wrote spends no budget, unless the site says that it checks such names."""

import json
from datetime import UTC

import pytest
from msgspec.structs import replace

from joulebook.core.jobs import Job, JobKey, JobQuery
from joulebook.core.settings import settings_from
from joulebook.managers.labels import believed_jobs
from joulebook.managers.lookup import manager_named
from joulebook.managers.protocol import ReadOptions
from tests.managers.cases import flux, kubernetes, oar
from tests.support.flux import capture

SITE = "[[hardware]]\ncores = 8\nidle_watts = 80\nmax_watts = 880\n[manager]\nkind = 'none'\n"
FLUX_JOB = json.loads(capture("jobs_recursive.json"))["jobs"][-1]
# A listing, the flags of the budget that its label names, and the column of a report that shows the label.
LISTINGS = {
    "kubernetes": (kubernetes.listing(kubernetes.PODS), ["--user", "alice"], "user"),
    "oar": (oar.OARSTAT, ["physics"], "account"),
    "flux": (json.dumps({"jobs": [FLUX_JOB | {"bank": "physics"}]}).encode(), ["physics"], "account"),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_enforced", [False, True])
@pytest.mark.parametrize("name", LISTINGS)
def test_an_imported_label_spends_a_budget_only_where_it_is_enforced(joulebook, tmp_path, name, is_enforced):
    listing, holder, column = LISTINGS[name]
    (tmp_path / "jobs").write_bytes(listing)
    (tmp_path / "site.toml").write_text(SITE + "labels_enforced = true\n" * is_enforced)
    site = ["--config", tmp_path / "site.toml", "--db", tmp_path / "site.db"]
    assert ("labels_enforced" in joulebook("import", tmp_path / "jobs", *site).stderr) != is_enforced
    joulebook("budget", "set", *holder, "--kwh", "9", "--since", "2020-01-01", "--until", "2040-01-01", *site)
    (budget,) = json.loads(joulebook("budget", "show", "--format=json", *site).stdout)["budgets"]
    assert (budget["used_kwh"] > 0) == is_enforced
    shown = json.loads(joulebook("report", tmp_path / "jobs", "--format=json", *site[:2]).stdout)
    assert holder[-1] in [job[column] for job in shown["jobs"]]


@pytest.mark.slow
@pytest.mark.parametrize("is_enforced", [False, True])
@pytest.mark.parametrize(
    ("name", "case", "lever"), [("kubernetes", kubernetes, "gate"), ("oar", oar, "hold"), ("flux", flux, "hold")]
)
def test_a_feed_and_its_levers_give_a_label_only_where_it_is_enforced(
    tmp_path, monkeypatch, name, case, lever, is_enforced
):
    field = LISTINGS[name][2]
    with case.live(tmp_path, monkeypatch) as live:
        settings = replace(live.settings, manager=replace(live.settings.manager, labels_enforced=is_enforced))
        manager = manager_named(name, settings)
        feed = manager.feed()
        listed = manager.jobs(JobQuery(since_s=1e9), ReadOptions(zone=UTC), all_users=True).jobs
        labels = {job.id: getattr(job, field) for job in listed}
        followed = [*feed.queue(), *feed.ended(1e9, 2e9), *feed.records(listed)]
        assert any(labels[job.id] for job in followed if job.id in labels)
        assert all(
            getattr(job, field) == (labels[job.id] if is_enforced else None) for job in followed if job.id in labels
        )
        assert any(getattr(one, field) for one in manager.levers().lever(lever).read(()).values()) == is_enforced
        if name == "kubernetes":  # A member of an account may see its budget.
            assert any(one.user for one in feed.accounts()) == is_enforced


def test_each_cluster_says_so_for_itself_and_a_nested_instance_is_never_checked():
    settings = settings_from({"clusters": [{"name": "north", "manager": {"labels_enforced": True}}, {"name": "south"}]})
    jobs = [Job(id="1", manager="flux", cluster=cluster, account="physics") for cluster in ("north", "south")]
    jobs += [replace(jobs[0], parent=JobKey("north", "2", None)), replace(jobs[1], manager="slurm")]
    assert [job.account for job in believed_jobs(jobs, settings)] == ["physics", None, None, "physics"]
