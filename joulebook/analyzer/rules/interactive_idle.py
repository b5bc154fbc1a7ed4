"""A notebook or a shell that holds hardware while nobody works in it."""

from fnmatch import fnmatchcase
from functools import lru_cache

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence, counted, duration
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.jobs import Job
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import NonNegative, Ratio
from joulebook.core.units import HOUR_S

_NAMES = (
    "interactive",
    "bash",
    "zsh",
    "tcsh",
    "*jupyter*",
    "*rstudio*",
    "*vscode*",
    "*code-server*",
    "sys/dashboard/*",
)
# The kernel cuts a program's name at 15 characters.
_PROGRAMS = ("jupyter-lab", "jupyter-noteboo*", "jupyterhub-sing*", "rsession", "code-server")


class InteractiveIdle(BuiltInRule, frozen=True, kw_only=True):
    """Finds an idle notebook or shell. A session is known by Slurm's interactive step, by work done over ssh on its
    only node, or by the patterns below, in which case does not matter.
    """

    max_mean_cores: NonNegative = 0.25  # It is idle if it used at most this many cores on average.
    max_gpu_utilization: Ratio = 0.05  # Its GPUs, if it has any, must also be at most this busy.
    min_elapsed_s: NonNegative = HOUR_S  # A shorter session is left alone.
    names: tuple[str, ...] = _NAMES  # Patterns for the names of jobs that are sessions.
    programs: tuple[str, ...] = _PROGRAMS  # Patterns for their programs, whose names are cut at 15 characters.

    traits = Traits(stake="waste")
    severity = "warning"
    explanation = Explanation(
        title="An idle interactive session",
        cause="A notebook or a shell was left open, or is used for reading and editing.",
        impact="It holds its CPUs, memory and GPUs until its time limit, whether or not anybody is there.",
        remedy="End the session when you leave it, ask for a short time and few resources, and submit long "
        "computations as batch jobs.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        job, mean_cores = evidence.job, evidence.mean_cores
        if mean_cores is None or (evidence.busiest_cores or 0) > self.max_mean_cores:
            return None
        if evidence.longest_s < self.min_elapsed_s or evidence.unseen_nodes or not self.is_interactive(job):
            return None
        held = counted(job.cpus or 1, "CPU")
        if job.gpus:
            if evidence.gpu_utilization is None or evidence.gpu_utilization > self.max_gpu_utilization:
                return None
            held += f" and {counted(job.gpus, 'GPU')}"
        return Verdict(
            f"An interactive session held {held} for {duration(evidence.elapsed_s)}, with {mean_cores:.2f} cores "
            "in use on average."
        )

    def is_interactive(self, job: Job) -> bool:
        return (
            (job.name is not None and _matches(job.name, self.names))
            or any(_matches(program, self.programs) for program in job.programs)
            or (job.step_summary is not None and job.step_summary.interactive)
        )


@lru_cache(maxsize=4096)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
