import re
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.core.errors import SettingsError
from joulebook.core.jobs import Listing
from joulebook.core.settings.mail import Mail
from joulebook.core.units import GIB
from joulebook.managers.lookup import flag_writer
from joulebook.reports.mail.digest import digest, digest_parts
from joulebook.reports.mail.records import Period, last_due_period, period_before, period_name
from joulebook.reports.mail.render import MAX_MAIL_BYTES, Links, Renderer
from joulebook.reports.mail.user_report import user_report
from joulebook.watcher.mail.outbox import compose
from tests.support import usage
from tests.support.mail_site import WEEK, job, settings_with, usual_jobs
from tests.support.reports import KWH, at

SETTINGS = settings_with(domain="example.org")
FLAGS = flag_writer(SETTINGS)
LINKS = Links(unsubscribe="https://energy.example.org/unsubscribe/x")


def report_on(jobs, period=WEEK, news=()):
    return user_report("alice", period, analyse(Listing(jobs), SETTINGS, flags=FLAGS), SETTINGS, news)


def sampled(blocks):
    found = analyse(Listing([]), usage.site(), blocks=blocks, flags=FLAGS)
    [entry] = found.jobs
    period = Period(int(entry.job.start_s), int(entry.job.start_s) + 86400)
    return period, replace(found, jobs=[replace(entry, job=replace(entry.job, user="alice"))])


def test_the_summary_and_the_fix_are_those_worked_out_by_hand():
    report = report_on(usual_jobs())
    # Four runs of 10 h at 100 W + 25% of 320 W, of which 75 W are for idle cores.
    assert (report.sums.jobs, report.before.jobs) == (4, 2)
    assert (report.sums.energy_j, report.sums.wasted_energy_j) == pytest.approx((7.2 * KWH, 3 * KWH))
    assert report.sums.co2e_g == pytest.approx(7.2 * 1.2 * 250)
    [fix] = report.fixes
    assert (fix.flags, fix.saving_j) == ("--ntasks=1 --cpus-per-task=10 --mem=64G --time=20:00:00", None)
    # Of the 22 cores that it gives up, its 64 GB keep 6 from others.
    assert (fix.gains.freed_j, fix.gains.cpu_hours_freed) == pytest.approx((6 * 16 / 32 * KWH, 6 * 16 * 10))
    assert "would have freed 960 CPU-hours" in " ".join(Renderer(UTC).report(report, LINKS).text.split())
    assert "7.20 kWh (up 100%)" in Renderer(UTC).report(report, LINKS).text


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("manager", ["slurm", "flux", "oar", "kubernetes"])
def test_the_command_that_edits_scripts_is_named_only_to_those_who_can_use_it(manager):
    report = report_on([replace(one, manager=manager) for one in usual_jobs()])
    assert report.fixes[0].flags
    assert ("joulebook fix" in " ".join(Renderer(UTC).report(report, LINKS).text.split())) == (manager == "slurm")


def test_a_job_is_split_at_the_periods_edge():
    report = report_on([job(1, "alice", "long", -1, hours=64, use=0.25)])
    assert (report.before.energy_j, report.sums.energy_j) == pytest.approx((0.18 * 16 * KWH, 0.18 * 48 * KWH))


def test_a_fixed_problem_is_praised_and_trivia_is_no_fix():
    runs = [
        job(day + 9, "alice", "a", day, cpus=32 if day < 0 else 8, use=0.2 if day < 0 else 0.8) for day in range(-3, 5)
    ]
    report = report_on([*runs, job(99, "alice", "tiny", 1, hours=0.5, use=0.1)])
    assert report.fixes == ()
    assert [(one.name, one.clean_runs) for one in report.fixed] == [("a", 5)]


def test_a_run_that_was_cut_short_is_no_ground_for_flags_and_the_mail_says_what_would_be():
    [fix] = report_on([job(1, "alice", "a", 1, use=0.25, peak_memory_bytes=GIB, state="CANCELLED")]).fixes
    assert (fix.flags, fix.saving_j) == (None, None)
    assert "until a run has completed" in fix.grounds and "as many CPUs as" in fix.remedy


def test_lost_work_is_energy_saved_and_goes_before_a_larger_timeout():
    killed, late = job(1, "alice", "a", 1, state="OUT_OF_MEMORY"), job(2, "alice", "b", 1, hours=99, state="TIMEOUT")
    first, second = report_on([killed, late]).fixes
    # 10 h at 95% of 320 W above the baseline.
    assert (first.rule, first.saving_j) == ("out-of-memory", pytest.approx(3.04 * KWH))
    assert first.saving_co2e_g == pytest.approx(3.04 * 1.2 * 250)
    assert (second.rule, second.saving_j, second.gains.words()) == ("timeout", None, None)


def wasteful(days, **fields):
    return [job(day, "alice", "a", day, **{"use": 0.1, "peak_memory_bytes": 4 * GIB, **fields}) for day in days]


def test_flags_name_their_script_and_their_grounds():
    runs = [*wasteful(range(3), script="small.sh", time_limit_s=10**6), job(9, "alice", "a", 4, script="big.sh")]
    [fix] = report_on(runs).fixes
    assert fix.name == "a (small.sh)"
    assert fix.grounds == "This rests on 3 runs. `joulebook fix small.sh` makes the change in the script."


def test_flags_that_raise_memory_come_with_the_kill_and_not_with_unused_memory():
    [fix] = report_on([*wasteful(range(3)), *wasteful([3], hours=0.5, state="OUT_OF_MEMORY")]).fixes
    assert "--mem=128G" in fix.flags and fix.evidence[1] == "Job 3 ran out of memory with 64 GB."


def test_a_run_that_timed_out_is_told_of_checkpoints_and_not_to_cut_its_memory():
    [fix] = report_on(wasteful([1], state="TIMEOUT")).fixes
    assert "checkpoints" in fix.remedy and "Ask for fewer" not in fix.remedy and "--mem" not in fix.flags


def test_advice_that_was_followed_is_not_given_again():
    assert report_on([*wasteful(range(3)), *wasteful([4], cpus=4, use=0.8, memory_bytes=5 * GIB)]).fixes == ()


def test_a_digest_does_not_size_a_family_on_one_accounts_runs():
    runs = [*wasteful(range(3)), job(9, "alice", "a", 4, account="other")]
    parts = digest_parts("alice", WEEK, analyse(Listing(runs), SETTINGS, flags=FLAGS), SETTINGS)
    assert digest(WEEK, parts, {("lab", "physics")}).fixes == ()


def test_jobs_link_to_the_dashboard_and_an_array_to_a_task():
    report = report_on([replace(one, id=f"5_{one.id}", array_id="5") for one in wasteful(range(3))])
    mail, url = Renderer(UTC).report(report, Links(site="https://x.example")), "https://x.example/jobs/5_2?cluster=lab"
    assert mail.html.count(f'href="{url}"') == 2 and url in mail.text
    assert "/jobs/" not in Renderer(UTC).report(report, LINKS).html


def test_unknown_use_is_not_called_good():
    report = report_on([job(1, "alice", "a", 1, cpu_time_s=None, peak_memory_bytes=None)])
    text = Renderer(UTC).report(report, LINKS).text
    assert "Wasted  ?" in text and "Too little is known" in text


@pytest.mark.parametrize(
    ("blocks", "shown"),
    [
        (usage.gpu_job(usage.TURING_GPU), ("GPU usage", "93.20%", "72.82%", "gpu-split")),
        (usage.system_job(usage.TURING_SYSTEM_SHARES), ("System time", "1,471", "121.37%")),
    ],
)
def test_sampled_jobs_show_their_tables(blocks, shown):
    period, found = sampled(blocks)
    mail = Renderer(UTC).report(user_report("alice", period, found, SETTINGS), LINKS)
    assert [words for words in shown if words not in mail.text or words not in mail.html] == []


def test_a_hot_gpu_is_for_administrators_alone():
    period, found = sampled(usage.gpu_job([90] * 60, temperature_c=91))
    parts = digest_parts("alice", period, found, SETTINGS)
    assert "91 °C" in Renderer(UTC).digest(digest(period, parts), LINKS).html
    assert "91 °C" not in Renderer(UTC).digest(digest(period, parts, {parts[0].account}), LINKS).html


@pytest.mark.slow
def test_ten_thousand_odd_jobs_make_a_whole_mail_under_100_kb():
    states = ("COMPLETED", "COMPLETED", "COMPLETED", "TIMEOUT", "OUT_OF_MEMORY", "FAILED", "COMPLETED")
    odd = {"gpus": 2, "gpu_utilization": 0.05, "peak_memory_bytes": GIB, "time_limit_s": 10**6, "use": 0.02}
    jobs = [
        job(number, "alice", f"{number % 1501}<script>\n{'🧪' * 300}", number % 7, state=states[number % 7], **odd)
        for number in range(10_000)
    ]
    report = report_on(jobs, news=["🧪" * 2000])
    mail = Renderer(UTC).report(report, LINKS)
    sent = compose(SETTINGS, "key", 0, "alice@example.org", mail, LINKS.unsubscribe)
    assert len(sent) < MAX_MAIL_BYTES
    assert max(map(len, sent.splitlines())) < 998
    assert len(report.fixes) == 3 and "10,000 jobs" in mail.html and "Remedy." in mail.html
    assert mail.html.endswith("</html>") and LINKS.unsubscribe in mail.html
    assert "&lt;script&gt;" in mail.html and not re.search(r"<(script|img|link|style)|url\(", mail.html)
    assert all(f'name="{anchor}"' in mail.html for anchor in re.findall(r'href="#(\w+)"', mail.html))


def test_a_site_overrides_one_block_and_is_told_of_a_mistake(tmp_path):
    report, template = report_on(usual_jobs()), tmp_path / "report.html"
    template.write_text('{% extends "builtin/report.html" %}{% block brand %}Ours{% endblock %}', encoding="utf-16")
    html = Renderer(UTC, None, tmp_path).report(report, LINKS).html
    assert ">Ours<" in html and "align-reads" in html
    template.write_text("\n{% if %}")
    with pytest.raises(SettingsError, match=r"report\.html, line 2"):
        Renderer(UTC, None, tmp_path).check()
    template.write_text("{{ report.nothing }}")
    with pytest.raises(SettingsError, match="nothing"):
        Renderer(UTC, None, tmp_path).report(report, LINKS)


@pytest.mark.parametrize(
    ("schedule", "now", "name", "hours", "before"),
    [
        ("weekly", "2026-03-30T07:00+01:00", "23 to 29 Mar 2026", 167, "16 to 22 Mar 2026"),
        ("weekly", "2026-03-30T06:59+01:00", "16 to 22 Mar 2026", 168, "9 to 15 Mar 2026"),
        ("daily", "2026-10-26T07:00Z", "25 Oct 2026", 25, "24 Oct 2026"),
        ("monthly", "2026-04-01T08:00Z", "March 2026", 743, "February 2026"),
    ],
)
def test_periods_follow_the_sites_clocks(schedule, now, name, hours, before):
    zone = ZoneInfo("Europe/London")
    period = last_due_period(at(now), Mail(schedule=schedule), zone)
    assert (period_name(period, zone), (period.until_s - period.since_s) / 3600) == (name, hours)
    assert period_name(period_before(period, zone), zone) == before


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ({}, "9 to 15 Mar 2026"),
        ({"weekday": "friday"}, "13 to 19 Mar 2026"),
        ({"weekday": "friday", "hour": 9}, "6 to 12 Mar 2026"),
    ],
)
def test_a_week_starts_on_the_sites_day_and_is_due_at_its_hour(table, name):
    assert period_name(last_due_period(at("2026-03-20T08:00Z"), Mail(**table), UTC), UTC) == name


def test_a_fix_below_the_sites_floor_is_not_among_the_top_ones():
    found = analyse(Listing(usual_jobs()), SETTINGS, flags=FLAGS)
    assert [len(user_report("alice", WEEK, found, settings_with(floor_kwh=kwh)).fixes) for kwh in (1, 100)] == [1, 0]


def test_the_digest_lists_a_gpu_from_the_sites_temperature_on():
    period, found = sampled(usage.gpu_job([90] * 60, temperature_c=80))
    for table, is_listed in (({}, False), ({"hot_gpu_c": 80}, True)):
        made = digest(period, digest_parts("alice", period, found, settings_with(**table)))
        assert ("GPU-n1-0" in repr(made)) == is_listed
