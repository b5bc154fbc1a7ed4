"""An estimate with what the database knows: the nodes, the job's past runs and its budgets."""

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.budget.job_estimate import estimate_job, fit
from joulebook.core.errors import UsageError
from joulebook.core.wire.estimate import FITS_WORST_FIRST, BudgetFit, Estimate, JobRequest
from joulebook.store.budgets import completed_runs
from joulebook.store.visibility import Visibility
from joulebook.watcher.budgets.standing import Standing
from joulebook.watcher.site import Site

PAST_RUNS = 20


def stored_estimate(
    connection: Connection, site: Site, request: JobRequest, visibility: Visibility, now_s: float
) -> Estimate:
    assumptions, standing, user = Assumptions(), Standing(connection, site, now_s), request.user
    if request.cluster is not None:
        site.settings.check_cluster(request.cluster)
    cluster = request.cluster or site.settings.site.cluster
    if site.settings.clusters and cluster is None:
        raise UsageError(f"say which cluster the job is for, with --cluster: {site.settings.cluster_names()}.")
    site = site.of(cluster)
    if request.account is None and user and (accounts := standing.accounts_of(user)):
        request = replace(request, account=accounts[0])
        assumptions.add(f"It is charged to the account {accounts[0]}. Name another with --account.")
    past = completed_runs(connection, user, request.name, PAST_RUNS, site.cluster) if user and request.name else []
    facility = site.facility(connection, assumptions)
    estimate = estimate_job(request, site.settings, site.hardware(connection), facility, assumptions, now_s, past)

    def drawn_on(seen_by: Visibility) -> list[BudgetFit]:
        budgets = [one for one in standing.budgets(seen_by) if standing.covers(one, user, request.account, cluster)]
        return [BudgetFit(fit(estimate, one), one) for one in standing.listing(budgets).budgets if one.in_force]

    fits = drawn_on(visibility)
    verdicts = [one.fits for one in fits] or ["yes"]
    if request.account is None:
        verdicts.append("unknown")
        assumptions.add("Its account is unknown, so no account's budget was checked. Give --account.")
    elif not visibility.everything and request.account not in {*standing.accounts_of(user or ""), *visibility.accounts}:
        verdicts.append("unknown")
        assumptions.add("You are not known to be in that account, so its budgets were not checked.")
    verdict = min(verdicts, key=FITS_WORST_FIRST.index)
    return replace(estimate, fits=verdict, budgets=fits, assumptions=assumptions.sentences())
