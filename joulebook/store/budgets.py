"""Keeps budgets and their history, and reads the use that counts against them."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from joulebook.analyzer.footprint import Footprint
from joulebook.core.accounts import Subtree
from joulebook.core.budgets import Amounts, Budget, BudgetChange, BudgetKey, completed, holder_name
from joulebook.core.errors import UsageError
from joulebook.core.jobs import JobQuery
from joulebook.core.results import JobReport
from joulebook.core.zones import utc_moment
from joulebook.store.dashboard import footprints
from joulebook.store.schema.jobs import HOLDS_RESOURCES, jobs
from joulebook.store.schema.site import budget_changes, budget_warnings, budgets
from joulebook.store.sql import equal_to, has_rows, insert_rows, json_records, upsert
from joulebook.store.summaries import read_reports, reports_by_row


def all_budgets(connection: Connection) -> list[Budget]:
    return list(json_records(connection, budgets, Budget))


def set_budgets(connection: Connection, wanted: Sequence[tuple[Budget, str | None]], by: str, now_s: float) -> int:
    """Each comes with its reason, and changes the one of the same holder and period. Returns how many changed."""
    changed = 0
    for number, (budget, reason) in enumerate(wanted):
        old = _find(connection, budget.key)
        try:
            budget = completed(budget, old)
        except UsageError as error:
            which = f"budgets[{number}], of {holder_name(budget.account, budget.user, budget.cluster)}: "
            raise UsageError(f"{which}{error}" if len(wanted) > 1 else str(error)) from None
        if old is not None and replace(old, earlier=()) == budget:
            continue
        if old is not None and budget.renews:
            budget = replace(budget, earlier=(*old.earlier, (int(now_s), old.limits)))
        upsert(connection, budgets, [_key_row(budget.key) | {"data": msgspec.json.encode(budget).decode()}])
        _record(connection, budget, budget.limits, old, by, reason, now_s)
        changed += 1
    return changed


def delete_budget(connection: Connection, key: BudgetKey, by: str, reason: str | None, now_s: float) -> bool:
    old = _find(connection, key)
    if old is not None:
        connection.execute(budgets.delete().where(*equal_to(budgets, **_key_row(key))))
        _record(connection, old, Amounts(), old, by, reason, now_s)
    return old is not None


def all_changes(connection: Connection) -> list[BudgetChange]:
    return list(json_records(connection, budget_changes, BudgetChange))


def warnings_given(connection: Connection, now_s: float) -> dict[str, float]:
    """The highest threshold so far, for the periods that have not ended."""
    own = budget_warnings.c
    return dict(connection.execute(select(own.name, own.threshold).where(own.until_s > int(now_s))).all())


def note_warning(connection: Connection, name: str, threshold: float, until_s: int) -> None:
    upsert(connection, budget_warnings, [{"name": name, "threshold": threshold, "until_s": until_s}])


def use(
    connection: Connection,
    since_s: int,
    until_s: int,
    by: Sequence[str],
    cluster: str | None,
    subtree: Subtree | None = None,
    user: str | None = None,
) -> dict[tuple[Any, ...], Footprint]:
    """What counts against budgets, over the days that start in that time, by columns of the rollups."""
    figures = ("facility_mj", "co2e_g", "cost")
    return footprints(
        connection, "jobs", since_s, until_s, by, figures=figures, subtree=subtree, cluster=cluster, user=user
    )


def running_jobs(connection: Connection) -> Iterator[JobReport]:
    return (stored.report for stored in read_reports(connection, JobQuery(), HOLDS_RESOURCES))


def completed_runs(
    connection: Connection, user: str, name: str, most: int, cluster: str | None = None
) -> list[JobReport]:
    """The latest, in order."""
    same = select(jobs.c.id).where(*equal_to(jobs, user=user, name=name, state="COMPLETED", cluster=cluster))
    ids = connection.scalars(same.order_by(jobs.c.last_s.desc().nulls_last()).limit(most)).all()
    found = (stored.report for stored in reports_by_row(connection, ids))
    return sorted((one for one in found if one.job.elapsed_s), key=lambda one: one.job.end_s or 0)


def accounts_used_by(connection: Connection, user: str) -> list[str]:
    """The one of the latest job first."""
    query = select(jobs.c.account).where(jobs.c.user == user, jobs.c.account.is_not(None)).group_by(jobs.c.account)
    return list(connection.scalars(query.order_by(func.max(jobs.c.submit_ms).desc())))


def has_jobs(connection: Connection, column: str, name: str) -> bool:
    return has_rows(connection, jobs.c[column] == name)


def _key_row(key: BudgetKey) -> dict[str, Any]:
    holder = {"account": key.account or "", "user": key.user or "", "cluster": key.cluster or ""}
    return holder | {"since_s": key.since_s, "until_s": key.until_s or 0}


def _find(connection: Connection, key: BudgetKey) -> Budget | None:
    return next(json_records(connection, budgets, Budget, **_key_row(key)), None)


def _record(
    connection: Connection,
    budget: Budget,
    limits: Amounts,
    old: Budget | None,
    by: str,
    reason: str | None,
    now_s: float,
) -> None:
    before = old.limits if old else Amounts()
    change = BudgetChange(
        time=utc_moment(now_s),
        by=by,
        reason=reason,
        action="set" if old is None else "delete" if limits == Amounts() else "replace",
        account=budget.account,
        user=budget.user,
        cluster=budget.cluster,
        since=utc_moment(budget.since_s),
        until=None if budget.until_s is None else utc_moment(budget.until_s),
        renews=budget.renews,
        carry_over=budget.carry_over,
        kwh=limits.kwh,
        co2e_kg=limits.co2e_kg,
        cost=limits.cost,
        previous_kwh=before.kwh,
        previous_co2e_kg=before.co2e_kg,
        previous_cost=before.cost,
    )
    insert_rows(connection, budget_changes, [{"data": msgspec.json.encode(change).decode()}])
