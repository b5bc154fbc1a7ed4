"""What plug-ins of every kind may import, beside their own protocol. docs/plug-ins.md describes it."""

from joulebook.core.accounts import Association
from joulebook.core.errors import InputError, JoulebookError, LimitError, SettingsError, UsageError
from joulebook.core.feedback import (
    DRAINED,
    HELD,
    HELD_AT_SUBMISSION,
    NO_JOBS,
    LeverName,
    Move,
    Position,
    SchedulerSetup,
)
from joulebook.core.hostlist import expand_hosts, fold_hosts
from joulebook.core.jobs import (
    Job,
    JobKey,
    JobQuery,
    Listing,
    Period,
    Request,
    Skipped,
    Step,
    StepSummary,
    Wait,
    WaitKind,
    WaitReason,
)
from joulebook.core.nodes import NodeInfo
from joulebook.core.parts import Breakdown, Part, PartUse
from joulebook.core.results import Ending, Energy, Explanation, Finding, JobReport, Severity, Stretch, Suggestion
from joulebook.core.samples import GpuReading, MeterDomain, MeterReading
from joulebook.core.settings import Settings
from joulebook.core.settings.feedback import Feedback
from joulebook.core.settings.tables import NonNegative, Positive, PositiveInt, Ratio, read_table
from joulebook.core.usage import (
    Activity,
    CpuActivity,
    Events,
    Gauge,
    GpuActivity,
    JobUsage,
    NodeLoad,
    NodeUsage,
    Runs,
    SystemTime,
)
from joulebook.io.secrets import read_secret

__all__ = [
    "DRAINED",
    "HELD",
    "HELD_AT_SUBMISSION",
    "NO_JOBS",
    "Activity",
    "Association",
    "Breakdown",
    "CpuActivity",
    "Ending",
    "Energy",
    "Events",
    "Explanation",
    "Feedback",
    "Finding",
    "Gauge",
    "GpuActivity",
    "GpuReading",
    "InputError",
    "Job",
    "JobKey",
    "JobQuery",
    "JobReport",
    "JobUsage",
    "JoulebookError",
    "LeverName",
    "LimitError",
    "Listing",
    "MeterDomain",
    "MeterReading",
    "Move",
    "NodeInfo",
    "NodeLoad",
    "NodeUsage",
    "NonNegative",
    "Part",
    "PartUse",
    "Period",
    "Position",
    "Positive",
    "PositiveInt",
    "Ratio",
    "Request",
    "Runs",
    "SchedulerSetup",
    "Settings",
    "SettingsError",
    "Severity",
    "Skipped",
    "Step",
    "StepSummary",
    "Stretch",
    "Suggestion",
    "SystemTime",
    "UsageError",
    "Wait",
    "WaitKind",
    "WaitReason",
    "expand_hosts",
    "fold_hosts",
    "read_secret",
    "read_table",
]
