"""Budgets: anyone reads those that apply to them, and administrators change them."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import tzinfo
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from msgspec.structs import replace

from joulebook.core import budgets
from joulebook.core.errors import UsageError
from joulebook.core.wire.estimate import ESTIMATE_PATH, Estimate, JobRequest
from joulebook.web.access import BUDGET_KEEPERS, Caller, client_for, visibility
from joulebook.web.bodies import RefusalError, answers, json_response, read_body, takes
from joulebook.web.context import Context, JobReader, TheContext, Time, require

router = APIRouter()

Administrator = Annotated[Caller, require(*BUDGET_KEEPERS)]
Name = Annotated[str | None, Query(max_length=budgets.MAX_NAME_CHARACTERS)]
Reason = Annotated[str | None, Query(max_length=budgets.MAX_REASON_CHARACTERS)]
_Delete = Callable[[str | None, str | None], Awaitable[Response]]  # by account and user

_ONE_ACCOUNT, _ONE_USER = f"{budgets.BUDGETS_PATH}/{{account}}", f"{budgets.USER_BUDGETS_PATH}/{{user}}"


@router.get(budgets.BUDGETS_PATH, responses=answers(budgets.BudgetList))
async def list_budgets(
    context: TheContext, caller: JobReader, account: Name = None, user: Name = None, at: Time = None
) -> Response:
    """The budgets that the caller may see, or those of them on which an account's or a user's jobs draw."""
    return await _listing(context, caller, account, user, at, only_own=False)


@router.get(_ONE_ACCOUNT, responses=answers(budgets.BudgetList))
async def budgets_of_account(context: TheContext, caller: JobReader, account: str, at: Time = None) -> Response:
    """The account's own budgets. The list is empty where it has none that the caller may see."""
    return await _listing(context, caller, account, None, at, only_own=True)


@router.put(_ONE_ACCOUNT, responses=answers(budgets.BudgetList), openapi_extra=takes(budgets.BudgetTerms))
async def set_budget_of_account(request: Request, context: TheContext, caller: Administrator, account: str) -> Response:
    """Makes a budget, or replaces the one of the same holder and period. With `user`, it is for their jobs alone."""
    terms = await read_body(request, budgets.BudgetTerms)
    if terms.account not in (None, account):
        raise RefusalError(422, "the body names another account than the path. Leave it out.")
    return await _save(context, caller, [replace(terms, account=account)])


@router.put(_ONE_USER, responses=answers(budgets.BudgetList), openapi_extra=takes(budgets.BudgetTerms))
async def set_budget_of_user(request: Request, context: TheContext, caller: Administrator, user: str) -> Response:
    """The same for a user, over all accounts."""
    terms = await read_body(request, budgets.BudgetTerms)
    if terms.user not in (None, user):
        raise RefusalError(422, "the body names another user than the path. Leave it out.")
    return await _save(context, caller, [replace(terms, user=user)])


@router.post(budgets.BUDGETS_PATH, responses=answers(budgets.BudgetList), openapi_extra=takes(budgets.BudgetBatch))
async def set_budgets(request: Request, context: TheContext, caller: Administrator) -> Response:
    """Sets several: all of them, or none."""
    return await _save(context, caller, (await read_body(request, budgets.BudgetBatch)).budgets)


async def _deletion(
    context: TheContext,
    caller: Administrator,
    cluster: Name = None,
    since: Time = None,
    until: Time = None,
    reason: Reason = None,
) -> _Delete:
    def delete(account: str | None, user: str | None) -> Response:
        zone = context.books.site.settings.zone
        period = _time_s(since, zone), _time_s(until, zone)
        if not client_for(context.books, caller).delete_budget(
            (account, user), cluster, period, budgets.kept_reason(reason)
        ):
            raise RefusalError(404, f"{budgets.holder_name(account, user, cluster)} has no such budget.")
        return Response(status_code=204)

    return lambda account, user: context.in_turn(partial(delete, account, user))


_Deletion = Annotated[_Delete, Depends(_deletion)]


@router.delete(_ONE_ACCOUNT, status_code=204, response_class=Response)
async def delete_budget_of_account(delete: _Deletion, account: str, user: Name = None) -> Response:
    """`since` and `until` say which, where there are several."""
    return await delete(account, user)


@router.delete(_ONE_USER, status_code=204, response_class=Response)
async def delete_budget_of_user(delete: _Deletion, user: str) -> Response:
    """`since` and `until` say which, where there are several."""
    return await delete(None, user)


@router.get(budgets.BUDGET_CHANGES_PATH, responses=answers(budgets.BudgetChanges))
async def budget_changes(
    context: TheContext, caller: Administrator, account: Name = None, user: Name = None
) -> Response:
    """Every change, the oldest first, with who made it and why."""
    history = partial(client_for(context.books, caller).budget_history, account, user)
    return json_response(await context.in_turn(history))


@router.post(ESTIMATE_PATH, responses=answers(Estimate), openapi_extra=takes(JobRequest))
async def estimate_a_job(request: Request, context: TheContext, caller: JobReader) -> Response:
    """What such a job would draw if it started now, and whether that fits its budgets. Nothing is stored."""
    job = await read_body(request, JobRequest)
    if caller.role != "admin" and job.user not in (None, caller.user):
        raise RefusalError(403, "only an administrator may name another user.")
    if not all(name is None or name.isprintable() for name in (job.user, job.name)):
        raise RefusalError(422, "user and name must be printable text.")
    estimate = partial(client_for(context.books, caller).estimate, job, partial(visibility, caller))
    return json_response(await context.in_turn(estimate))


async def _listing(
    context: Context, caller: Caller, account: str | None, user: str | None, at: str | None, *, only_own: bool
) -> Response:
    client, at_s = client_for(context.books, caller), _time_s(at, context.books.site.settings.zone)
    listing = partial(client.budgets, account, user, at_s, partial(visibility, caller), only_own=only_own)
    return json_response(await context.in_turn(listing))


async def _save(context: Context, caller: Caller, terms: Sequence[budgets.BudgetTerms]) -> Response:
    def save() -> budgets.BudgetList:
        wanted = []
        for number, one in enumerate(terms):
            try:
                wanted.append(
                    (budgets.budget_of(one, context.books.site.settings.zone), budgets.kept_reason(one.reason))
                )
            except UsageError as error:
                raise RefusalError(422, f"budgets[{number}]: {error}" if len(terms) > 1 else str(error)) from None
        return client_for(context.books, caller).save_budgets(wanted)

    return json_response(await context.in_turn(save))


def _time_s(text: str | None, zone: tzinfo) -> int | None:
    return None if text is None else budgets.parse_edge(text, zone)
