"""A site's threshold on a metric of its own."""

from typing import Literal

from msgspec import Struct

from joulebook.analyzer.rules.evidence import BuiltInRule, Evidence
from joulebook.analyzer.rules.protocol import Traits, Verdict
from joulebook.core.results import Explanation
from joulebook.core.settings.tables import Ratio
from joulebook.core.usage import Activity


class Limit(Struct, frozen=True, kw_only=True):
    """A limit of the site's own on a sampled metric. A job that passes it gets a finding."""

    metric: str  # The metric's name, from `[[sensors.files.metrics]]` or a sensor plug-in.
    statistic: Literal["mean", "min", "max"] = "mean"  # Which of its figures over the job is compared.
    above: float | None = None  # It fires when that is above this. Give `above`, `below` or both.
    below: float | None = None  # It fires when that is below this.
    advice: str = ""  # A sentence that is added to the finding.
    stake: Ratio = 0.1  # The share of the job's energy by which the finding is ranked.

    def __post_init__(self) -> None:
        if self.above is None and self.below is None:
            raise ValueError(f"the limit on {self.metric} needs `above` or `below`")

    def passed_by(self, activity: Activity) -> str | None:
        """A sentence that says how."""
        gauge = dict(activity.metrics).get(self.metric)
        if gauge is None:
            return None
        value = {"mean": gauge.mean, "min": gauge.lowest, "max": gauge.highest}[self.statistic]
        if self.above is not None and value > self.above:
            return f"The {self.statistic} of {self.metric} was {value:.4g}, above {self.above:g}."
        if self.below is not None and value < self.below:
            return f"The {self.statistic} of {self.metric} was {value:.4g}, below {self.below:g}."
        return None


class SiteMetric(BuiltInRule, frozen=True, kw_only=True):
    limits: tuple[Limit, ...] = ()

    traits = Traits(needs="samples", stake="energy")
    severity = "warning"
    explanation = Explanation(
        title="Past one of the site's limits",
        cause="A metric that this site measures on its nodes passed its limit while the job ran.",
        impact="The site watches it because it slows jobs down or wastes energy. On a shared node, another job may "
        "be the cause.",
        remedy="Follow the advice in the message, or ask the help desk.",
        effort="script",
    )

    def judge(self, evidence: Evidence) -> Verdict | None:
        usage = evidence.usage
        if usage is None:
            return None
        passed = [(limit, how) for limit in self.limits if (how := limit.passed_by(usage.overall))]
        if not passed:
            return None
        return Verdict(
            " ".join(f"{how} {limit.advice}".rstrip() for limit, how in passed),
            stake_share=max(limit.stake for limit, _ in passed),
            nodes=tuple(
                node.name for node in usage.nodes if any(limit.passed_by(node.activity) for limit, _ in passed)
            ),
        )
