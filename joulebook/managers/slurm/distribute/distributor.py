"""Samples a cluster's busy nodes in rounds, through short collector jobs."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from joulebook.core.errors import JoulebookError
from joulebook.core.hostlist import expand_hosts
from joulebook.core.settings.collector import Distribute
from joulebook.managers.slurm.distribute.commands import Cluster, SubmitLimitError
from joulebook.managers.slurm.distribute.round import Round, Route, Routes, Visit, choose_routes

log = logging.getLogger(__name__)

MAX_FAILURES_BEFORE_A_SUCCESS = 6
MAX_SILENT_POLLS = 30
NO_ROUTE = "it is in no partition that can be used"

_BUSY_NODES_KEPT_S = 60


class Distributor:
    def __init__(
        self,
        cluster: Cluster,
        options: Distribute,
        collector: Callable[[str, float], Sequence[str]],
        folder: Path,
        wait: Callable[[float], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`collector` gives the command for a node and a duration. `wait` sleeps, and says whether to stop."""
        self._cluster = cluster
        self._options = options
        self._collector = collector
        self._folder = folder
        self._wait = wait
        self._clock = clock
        self._only = None if options.nodes is None else set(expand_hosts(options.nodes))
        self._routes: Routes | None = None
        self.stopped = False
        self._surveyed_s = 0.0
        self._failures = 0
        self.has_sampled = False

    def plan(self) -> Round:
        """A new round, for which nothing has been submitted."""
        routes = choose_routes(self._cluster.offerings(), self._options)
        if self._routes is None or routes.unusable != self._routes.unusable:
            for name, why in routes.unusable.items():
                log.warning("the partition %s is not used: %s", name, why)
        if not routes.by_node:
            raise JoulebookError(
                "no partition can take a collector's job. Check partitions, accounts and qos in [distribute], "
                "and your own with: sacctmgr show assoc where user=$USER"
            )
        self._routes = routes
        planned = Round(self._options)
        self._survey(planned)
        return planned

    def routes_to(self, node: str) -> list[Route]:
        return self._routes.by_node.get(node, []) if self._routes else []

    def run(self, rounds: int | None) -> list[Visit]:
        """Until that many rounds are over, or it is stopped. Returns the last round's visits, and leaves no job."""
        number = 0
        try:
            current = self.plan()
            while True:
                number += 1
                self._go_round(current)
                visits = list(current.visits.values())
                sampled = sum(visit.sampled for visit in visits)
                log.info("round %d: sampled %d of %d busy nodes", number, sampled, len(visits))
                if number == rounds or self._rest(self._options.pause_s):
                    return visits
                current = self._patiently(self.plan) or current
        finally:
            self._cluster.cancel_all()

    def _go_round(self, current: Round) -> None:
        while not self.stopped:
            self._offer(current)
            if current.is_over or self._rest(self._options.poll_s):
                return
            self._patiently(lambda: self._look(current))
            if not self.has_sampled and self._failures >= MAX_FAILURES_BEFORE_A_SUCCESS:
                raise JoulebookError(
                    f"the first {self._failures} collectors all failed. Their logs are in {self._folder}. If there "
                    "are none, the nodes cannot write there. If they cannot find joulebook, set distribute.command."
                )

    def _survey(self, current: Round) -> None:
        busy = self._cluster.busy_nodes()
        current.see_busy_nodes({node: jobs for node, jobs in busy.items() if self._only is None or node in self._only})
        self._surveyed_s = self._clock()

    def _offer(self, current: Round) -> None:
        room = current.room()
        for visit in current.queue:
            if not room or self._rest(0):
                return
            try:
                # A refusal takes up room too, so that Slurm never gets a burst of them.
                room -= self._submit(current, visit)
            except SubmitLimitError as error:
                if not current.live:
                    self._miss(current, visit, str(error))
                return

    def _submit(self, current: Round, visit: Visit) -> bool:
        """Returns whether Slurm was asked."""
        routes = self.routes_to(visit.node)
        if not routes:
            current.missed(visit, NO_ROUTE, for_good=True)
            return False
        # Each try starts with another route, since one that is accepted may still never start.
        first = visit.tries % len(routes)
        refusals: list[JoulebookError] = []
        for route in routes[first:] + routes[:first]:
            command = self._collector(visit.node, route.visit_s)
            try:
                job_id = self._cluster.submit(visit.node, route, command, self._log_path(visit))
            except JoulebookError as error:
                refusals.append(error)
            else:
                current.offered(visit, job_id, self._clock())
                log.info("%s: offered as job %s in %s", visit.node, job_id, route.partition)
                return True
        if limited := [error for error in refusals if isinstance(error, SubmitLimitError)]:
            raise limited[0]
        self._miss(current, visit, str(refusals[0]))
        return True

    def _miss(self, current: Round, visit: Visit, problem: str) -> None:
        current.missed(visit, problem)
        log.warning("%s: %s", visit.node, problem)

    def _look(self, current: Round) -> None:
        before = {visit.job_id: (visit, visit.tries) for visit in current.live if visit.job_id}
        states = self._cluster.states(list(before))
        # Left by an sbatch or an scancel that timed out.
        strays = [job for job, (phase, _) in states.items() if job not in before and phase in ("waiting", "running")]
        unwanted = current.see_jobs(states, self._clock())
        for job_id, (visit, tries) in before.items():
            failed = states[job_id][0] == "failed"
            self._failures += failed
            if visit.sampled:
                self.has_sampled = True
                log.info("%s: sampled", visit.node)
            elif visit.tries > tries:
                visit.problem = f"{visit.problem}; see {self._log_path(visit)}" if failed else visit.problem
                log.warning("%s: %s", visit.node, visit.problem)
        self._cluster.cancel(unwanted + strays)
        if current.room() and self._clock() - self._surveyed_s >= _BUSY_NODES_KEPT_S:
            self._survey(current)

    def _patiently(self, ask: Callable[[], Round | None]) -> Round | None:
        """Outlasts a restart of the controller."""
        for _ in range(MAX_SILENT_POLLS):
            try:
                return ask()
            except JoulebookError as error:
                log.warning("%s", error)
            if self._rest(self._options.poll_s):
                return None
        return ask()

    def _log_path(self, visit: Visit) -> Path:
        return self._folder / f"{visit.node}.log"

    def _rest(self, wait_s: float) -> bool:
        self.stopped = self.stopped or self._wait(wait_s)
        return self.stopped
