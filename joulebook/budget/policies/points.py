"""Points for efficient runs and against wasteful ones, in proportion to what they held. A point is a joule."""

from typing import Annotated

from msgspec import Meta, Struct

from joulebook.budget.policies.protocol import Adjustment, Holding
from joulebook.core.results import JobReport
from joulebook.core.settings.tables import Ratio


class Points(Struct, frozen=True, kw_only=True):
    """The fair-share policy that gives a bonus for efficient runs, as well as a malus for wasteful ones."""

    par: Annotated[float, Meta(gt=0, lt=1)] = 0.75  # The efficiency that neither earns nor costs.
    bonus: Ratio = 0.25  # What a job earns by using all that it held, as a share of what that draws beyond idle.

    def judge(self, report: JobReport, holding: Holding, waste_malus: float) -> Adjustment:
        # Both grow from par without a step, so holding more for the same work never earns a point.
        par_j = self.par * holding.held_j
        if holding.used_j > par_j:
            return Adjustment(bonus_j=self.bonus * (holding.used_j - par_j) / (1 - self.par))
        justified_j = holding.held_j - holding.unused_j
        return Adjustment(malus_j=waste_malus * max(par_j - justified_j, 0) / self.par)
