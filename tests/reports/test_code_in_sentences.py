"""A sentence names a command between backticks. Every page and mail sets that as code."""

from datetime import UTC

from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.statement import Issued
from joulebook.core.jobs import Listing, Skipped
from joulebook.core.results import Explanation, Finding, Report, Suggestion
from joulebook.reports.html_report import write_html
from joulebook.reports.mail.render import Links, Renderer
from joulebook.reports.mail.user_report import user_report
from joulebook.reports.statement import Printed, write_statement_html
from joulebook.reports.templating import html_environment
from tests.reports.test_statement_rounding import statement
from tests.support.mail_site import WEEK, settings_with, usual_jobs
from tests.support.reports import entry, written

EXPLANATION = Explanation("Odd", "See `cause`.", "See `impact`.", "See `remedy`.")


def check(html, *names):
    assert "`" not in html
    assert [name for name in names if f"<code>{name}</code>" not in html] == []


def test_in_the_report():
    advice = {
        "findings": (Finding("odd", "hint", "See `message`.", remedy="Run `own remedy`."),),
        "suggestion": Suggestion(cpus=1, runs=2, words="See `words`.", note="See `note`."),
    }
    report = Report(
        jobs=[entry(id, notes=("See `job's note`.",), extra=advice) for id in "12"],
        skipped=[Skipped("a.txt", 1, "see `reason`")],
        assumptions=["See `assumption`."],
        explanations={"odd": EXPLANATION},
    )
    for detail in (False, True):
        page = written(write_html, report, scope="See `scope`.", detail=detail)
        check(page, "message", "own remedy", "words", "note", "job&#39;s note", "reason", "assumption", "scope")
        check(page, "cause", "impact", "remedy")
    check(written(write_html, Report(jobs=[]), empty_advice="Try `audit`."), "audit")


def test_in_a_mail():
    settings = settings_with(domain="example.org")
    found = analyse(Listing(usual_jobs()), settings)
    jobs = [
        replace(one, findings=tuple(replace(f, message="See `message`.", remedy="Run `own`.") for f in one.findings))
        for one in found.jobs
    ]
    found = replace(found, jobs=jobs, explanations=dict.fromkeys(found.explanations, EXPLANATION))
    mail = Renderer(UTC).report(user_report("alice", WEEK, found, settings), Links())
    check(mail.html, "message", "own", "cause", "impact", "remedy")
    assert "`own`" in mail.text


def test_in_a_statement():
    printed = Printed(Issued(replace(statement([]), assumptions=["List them with `nodes`."])), "account")
    check(written(lambda _, __, stream: write_statement_html(printed, stream), None), "nodes")


def test_code_stays_text_and_a_backtick_alone_stays_as_it_is():
    shown = html_environment().from_string("{{ text | with_code }}").render(text="`<b>` and it`s")
    assert shown == "<code>&lt;b&gt;</code> and it`s"
