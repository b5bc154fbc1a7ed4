"""Finds the adapter for a cluster, a saved listing or a job, and has it word flags and reasons."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import tee
from typing import Any, cast

from msgspec.structs import replace

from joulebook.core.accounts import AccountTree, Association
from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.jobs import Job, JobQuery, Listing, WaitReason, in_subtree
from joulebook.core.plugins import load_plugin, plugin_names
from joulebook.core.results import Flags, Suggestion
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.io.inputs import decode, head, open_input, text_lines
from joulebook.managers.commands import added_environment
from joulebook.managers.foreign import refuse_foreign_lines
from joulebook.managers.protocol import Abilities, Manager, ReadOptions, Source, nothing_read
from joulebook.managers.saved_json import looks_like_json

log = logging.getLogger(__name__)

# Outermost first: Flux and HyperQueue run inside other managers' allocations, and a laptop's kubeconfig is the
# weakest sign of all. A site's own adapter comes where the None is.
_ORDER = ("slurm", "oar", "flux", None, "hyperqueue", "kubernetes")
# The manager whose listings can come without a header, and so without anything to know them by.
_HEADERLESS = "slurm"
# The methods that hand out something that runs commands in its turn.
_PARTS = ("feed", "levers", "lever")


def manager_named(name: str, settings: Settings) -> Manager:
    settings = settings.for_cluster(None)
    return _bound(load_plugin("managers", name)(settings), settings)


def manager_names() -> list[str]:
    """The installed adapters in the order in which they are tried, none of them imported."""
    return sorted(plugin_names("managers"), key=lambda name: _ORDER.index(name if name in _ORDER else None))


def local_manager(settings: Settings) -> Manager | None:
    """The manager that the settings name, else the first that can be asked from this machine."""
    settings = settings.for_cluster(None)
    kind = settings.manager.kind
    if kind == "none":
        return None
    if kind == "auto":
        return next((manager for _, manager in _adapters(settings) if manager.unavailable_reason() is None), None)
    manager = manager_named(kind, settings)
    if reason := manager.unavailable_reason():
        raise JoulebookError(
            f'manager.kind is "{kind}", but {reason}. Run this on a login node, or name a saved listing.'
        )
    return manager


def read_listings(sources: Sequence[Source], options: ReadOptions, settings: Settings) -> Listing:
    """The jobs of all the files, each read by the adapter that recognises its content."""
    adapters = _adapters(settings)
    by_manager: dict[str, list[Source]] = {}
    for source in sources:
        start = head(source.stream)
        adapters, to_try = tee(adapters)  # so that each is loaded once
        # No two adapters claim the same content, so those after the first need not be imported.
        name = next((name for name, manager in to_try if manager.recognises(start)), None)
        if name is None and not options.columns:
            raise _unrecognised(source, start, settings)
        by_manager.setdefault(name or _HEADERLESS, []).append(source)
    options = replace(options, refuse_unread=True)
    listings = [manager_named(name, settings).read_listings(own, options) for name, own in by_manager.items()]
    for listing in listings:
        if listing.skipped and not listing.jobs:
            raise nothing_read(listing.skipped[0])
    if len(listings) == 1:
        return listings[0]
    return Listing(
        [job for listing in listings for job in listing.jobs],
        [row for listing in listings for row in listing.skipped],
        [note for listing in listings for note in listing.notes],
    )


def export_commands(settings: Settings) -> str:
    """For a message: an indented line for each manager, with the command that saves a listing."""
    declared = [manager.abilities for _, manager in _adapters(settings) if hasattr(manager, "abilities")]
    return "\n".join(f"  {each.title}: {each.export_command}" for each in declared)


def _bound(manager: Manager, settings: Settings) -> Manager:
    if settings.cluster is None and not settings.manager.environment:
        return manager
    return cast(Manager, _Bound(manager, settings))


class _Bound:
    """Stands for a manager, a feed, its levers or one lever, so that no adapter has to pass an environment around."""

    def __init__(self, inner: object, settings: Settings) -> None:
        self._inner, self._settings = inner, settings

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        return self._calling(name, member) if callable(member) else member

    def _calling(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            with added_environment(self._settings.manager.environment):
                result = method(*arguments, **options)
            if name == "cluster":
                self._check_name(result)
            return _Bound(result, self._settings) if name in _PARTS else result

        return call

    def _check_name(self, answered: str) -> None:
        """Otherwise one cluster would be steered by another's figures."""
        if self._settings.cluster not in (None, answered):
            raise JoulebookError(
                f"the manager of cluster {self._settings.cluster} calls itself {printable(answered)}. Correct name "
                "under [[clusters]], or rest_url or environment under [clusters.manager]."
            )


def _adapters(settings: Settings) -> Iterator[tuple[str, Manager]]:
    """Each is imported when its turn comes. One that cannot be loaded does not stop the others."""
    settings = settings.for_cluster(None)
    for name in manager_names():
        try:
            adapter = load_plugin("managers", name)
        except JoulebookError as error:
            log.warning("%s", error)
        else:
            yield name, _bound(adapter(settings), settings)


def _unrecognised(source: Source, start: bytes, settings: Settings) -> InputError:
    export = f"Export your jobs with:\n{export_commands(settings)}"
    if not decode(start).strip():
        return InputError(f"{source.name} is empty. {export}")
    refuse_foreign_lines(source.name, decode(start))
    if looks_like_json(start):
        return InputError(f"{source.name} looks like JSON, but not like any manager's listing of jobs. {export}")
    next(text_lines(source.stream, source.name))  # Says so if the first line is past the limit.
    return InputError(
        f"{source.name} is not a job listing that joulebook knows: it is not JSON, and has no header line with a "
        f"JobID column. If it is a table without one, name its fields with --columns JobID,User,... {export}"
    )


def flag_writer(settings: Settings) -> Flags:
    @cache
    def manager(name: str, cluster: str | None) -> Manager | None:
        try:
            return manager_named(name, settings.for_cluster(cluster))
        except JoulebookError:
            return None

    def flags(job: Job, suggestion: Suggestion) -> str | None:
        found = manager(job.manager, job.cluster)
        return found.flags(job, suggestion) if found else None

    return flags


def manager_reason(job: Job) -> tuple[str, WaitReason | None]:
    """The manager's title, and its reason if it gave one."""
    try:
        abilities: Abilities = load_plugin("managers", job.manager).abilities
    except JoulebookError:  # The books can outlast an adapter.
        abilities = Abilities(title=job.manager, export_command="")
    if job.state != "PENDING" or job.wait is None:
        return abilities.title, None
    if abilities.wait_reason:
        return abilities.title, abilities.wait_reason(job, job.wait)
    text = job.wait.detail or "That is the manager's own word."
    return abilities.title, WaitReason(code=job.wait.code, text=text, waiting_helps=None, remedy="See its manual.")


def saved_tree(settings: Settings) -> list[Association]:
    if settings.fairshare.tree is None:
        return []
    from joulebook.managers.slurm.associations import read_associations

    name = str(settings.path(settings.fairshare.tree))
    with closing(open_input(name)) as stream:
        return read_associations(stream, name)


def manager_tree(settings: Settings) -> list[Association]:
    try:
        manager = local_manager(settings)
        return manager.feed().accounts() if manager else []
    except JoulebookError as error:
        log.warning(
            "no account tree, so all shares are equal and no account is below another: %s", printable(str(error))
        )
        return []


def with_local_subtrees(query: JobQuery, settings: Settings, listing: Listing | None = None) -> JobQuery:
    """For the jobs of a saved listing, or with none, for those that the manager is about to be asked for."""
    if not query.accounts:
        return query
    if not (listed := saved_tree(settings)):
        listed = manager_tree(settings)
        # A saved listing may well come from another cluster than the local manager's.
        if listing and all(job.cluster for job in listing.jobs):
            clusters = {None, *(job.cluster for job in listing.jobs)}
            listed = [one for one in listed if one.cluster in clusters]
    wider = in_subtree(query, AccountTree(listed).subtree(*query.accounts))
    if listing and wider.accounts:
        known = {one.account for one in listed}.union(job.account for job in listing.jobs if job.account)
        if unknown := ", ".join(name for name in query.accounts if name not in known):
            why = "nor has the account tree" if listed else "and no tree says what is below it. Set tree in [fairshare]"
            log.warning("no job has the account %s, %s.", printable(unknown), why)
    return wider
