"""What `joulebook doctor` says of a cluster's nodes, from a database or a watcher."""

from datetime import UTC, datetime

from msgspec.structs import replace

from joulebook.analyzer.render.quantities import count, duration
from joulebook.cli.doctor.checks import Check, sentence
from joulebook.client.places import Places
from joulebook.core.errors import JoulebookError
from joulebook.core.hostlist import fold_hosts
from joulebook.core.remote import WatcherError
from joulebook.core.wire import NodeStatus, skew_in_words

_MAX_CLOCKS_NAMED = 10


def node_checks(source: str, places: Places, cluster: str | None) -> list[Check]:
    try:
        with places.open_client(timeout_s=10) as client:
            listed = client.nodes()
    except JoulebookError as error:
        if isinstance(error, WatcherError) and error.problem.status == 403 and "collector" in error.problem.detail:
            detail = f"{places.shown_source()} knows this collector's token, which may not list the nodes."
            return [Check("cluster", source, "ok", detail)]
        # The site's settings reach machines and users that have no access to what they name.
        was_asked_for = places.db or places.watcher
        return [Check("cluster", source, "error" if was_asked_for else "missing", sentence(str(error)))]
    own = [node for node in listed.nodes if cluster is None or node.cluster in (None, cluster)]
    several = len({node.cluster for node in own} - {None}) > 1
    listed = replace(listed, nodes=[replace(node, cluster=node.cluster if several else None) for node in own])
    heard = sum(not node.silent and node.last_heard is not None for node in listed.nodes)
    lately = f"in the last {duration(listed.silent_after_s)}"
    detail = f"{places.shown_source()} knows {count(len(listed.nodes), 'node')}; {heard:,} sent samples {lately}."
    checks = [Check("cluster", source, "ok", detail)]
    if silent := [node for node in listed.nodes if node.silent and node.last_heard]:
        quiet_s = (datetime.now(UTC) - max(node.last_heard for node in silent if node.last_heard)).total_seconds()
        detail = f"Nothing from {_names(silent)} for {duration(quiet_s)}{' or more' * (len(silent) > 1)}."
        remedy = "If such a node is up, read its collector's log: journalctl -u joulebook-collector."
        checks.append(Check("cluster", "silent", "error", detail, remedy))
    if unheard := [node for node in listed.nodes if node.last_heard is None]:
        detail = f"The manager lists {_names(unheard)}, and no samples ever came from there."
        remedy = "Start `joulebook collect` there, with --node if the manager's name is not the host's."
        checks.append(Check("cluster", "unheard", "missing", detail, remedy))
    if wrong := [node for node in listed.nodes if node.clock_wrong]:
        remedy = "Synchronise the clocks, as with chrony. Samples are matched to jobs and intensities by time."
        checks.append(Check("cluster", "clocks", "error", _clocks(wrong), remedy))
    return checks


def _names(nodes: list[NodeStatus]) -> str:
    by_cluster: dict[str | None, list[str]] = {}
    for node in nodes:
        by_cluster.setdefault(node.cluster, []).append(node.name)
    return " and ".join(fold_hosts(names) + (f" of {name}" if name else "") for name, names in by_cluster.items())


def _clocks(wrong: list[NodeStatus]) -> str:
    worst = sorted(wrong, key=lambda node: -abs(node.clock_skew_ms or 0))
    parts = [f"{_names([node])}'s is {skew_in_words(node.clock_skew_ms or 0)}" for node in worst[:_MAX_CLOCKS_NAMED]]
    if others := worst[_MAX_CLOCKS_NAMED:]:
        parts.append(f"those of {_names(others)} are wrong by less")
    return "; ".join(parts) + "."
