"""My reports: what the mail says, for the current period and every earlier one, with a tip of the day."""

import logging
from datetime import date, datetime

from fastapi import Request, Response

from joulebook.core.settings import Settings
from joulebook.io.inputs import decode
from joulebook.reports.mail import wording
from joulebook.reports.mail.records import Period, period_noun
from joulebook.web.context import JobReader, TheBooks
from joulebook.web.pages.shell import NavigationLink, page, page_router
from joulebook.web.routes.reports import TheReports

log = logging.getLogger(__name__)
router = page_router()
NAVIGATION = NavigationLink(31, "My reports", "reports")

MAX_TIPS_BYTES = 256 * 1024

# Text between backticks is shown as code.
BUILT_IN_TIPS = (
    "Try a change on one short job before you submit a thousand. `joulebook run -- COMMAND` says what it used.",
    "More cores help only a program that can use them. Time a run on half as many: if it is about as fast, keep that.",
    "Ask for a little more memory than your last run's peak. Memory that you hold can leave other cores without work.",
    "A time limit close to the real run time lets the scheduler fit your job into gaps, so it often starts sooner.",
    "A GPU draws power while it waits for data. Prepare the data in a job without GPUs, and train in a second one.",
    "Save checkpoints in long jobs. One that reaches its time limit without any has to spend its energy again.",
    "Many libraries start a thread for every core of the node. Set `OMP_NUM_THREADS` to the cores that you asked for.",
    "End an interactive session when you leave your desk. It holds its cores and GPUs whether you type or not.",
    "Begin a batch script with `set -e`, so that a failed step stops the job before the later ones run for nothing.",
    "Thousands of small files keep a job waiting on the file system. Pack them, and unpack them on the node's disk.",
    "Stop a sweep's hopeless runs early. The cheapest computation is the one that you do not run.",
    "Writing a paper? `joulebook report --cite` words the energy and carbon of your jobs for it.",
)


@router.get("/reports")
def my_reports(request: Request, books: TheBooks, caller: JobReader, reports: TheReports) -> Response:
    settings = books.site.settings
    return page(
        request,
        "reports.html",
        caller=caller,
        reports=reports,
        report=reports.report,
        noun=period_noun(Period(reports.period.since_s, reports.period.until_s), settings.zone),
        user_before=max((user for user in reports.users if user < (reports.user or "")), default=None),
        user_after=min((user for user in reports.users if user > (reports.user or "")), default=None),
        tip=tip_of_the_day(settings, datetime.now(settings.zone).date()),
        wording=wording,
    )


def tip_of_the_day(settings: Settings, day: date) -> str | None:
    """None where the site's file holds no tip."""
    tips = _tips(settings)
    return tips[day.toordinal() % len(tips)] if tips else None


def _tips(settings: Settings) -> tuple[str, ...]:
    """Read each time, so that an edit needs no restart. No report is held up for it."""
    if settings.web.tips_file is None:
        return BUILT_IN_TIPS
    path = settings.path(settings.web.tips_file)
    try:
        with open(path, "rb") as stream:
            content = stream.read(MAX_TIPS_BYTES + 1)
    except OSError as error:
        log.warning("tips_file under [web]: %s: %s. The built-in tips are shown.", path, error.strerror)
        return BUILT_IN_TIPS
    if len(content) > MAX_TIPS_BYTES:
        log.warning("tips_file under [web]: %s is over 256 kB. The built-in tips are shown.", path)
        return BUILT_IN_TIPS
    lines = (" ".join(line.split()) for line in decode(content).splitlines())
    return tuple(line for line in lines if line and not line.startswith("#"))
