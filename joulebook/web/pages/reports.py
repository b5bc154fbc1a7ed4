"""My reports: what the mail says, for the current period and every earlier one."""

from datetime import datetime

from fastapi import Request, Response

from joulebook.analyzer.mail import wording
from joulebook.analyzer.mail.periods import Period, period_noun
from joulebook.web.context import JobReader, TheBooks
from joulebook.web.pages.shell import Entry, page, page_router
from joulebook.web.pages.tips import tip_of_the_day
from joulebook.web.routes.reports import TheReports

router = page_router()
NAVIGATION = Entry(31, "My reports", "reports")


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
