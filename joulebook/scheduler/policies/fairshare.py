"""Those who have used the least energy go first. Waiting counts too, so that everyone's turn comes."""

from joulebook.core.accounts import NEUTRAL_FACTOR
from joulebook.core.settings.tables import Positive
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.scheduler.policies.protocol import Pending, Plan, Policy


class FairShare(Policy, frozen=True, kw_only=True):
    """The policy that orders the queue by the owner's fair-share factor plus the time waited."""

    age_days: Positive = 7  # The wait that is worth as much as the whole range of factors.

    def order(self, plan: Plan) -> None:
        factors, now_s, age_s = plan.snapshot.factors, plan.now_s, self.age_days * DAY_S

        def value(job: Pending) -> float:
            return factors.get((job.user, job.account), NEUTRAL_FACTOR) + (now_s - job.submit_s) / age_s

        def reason(job: Pending) -> str:
            factor = factors.get((job.user, job.account), NEUTRAL_FACTOR)
            waited_h = (now_s - job.submit_s) / HOUR_S
            return f"Its owner's fair-share factor is {factor:.2f}, and it has waited {waited_h:.1f} h."

        plan.rank(value, reason)
