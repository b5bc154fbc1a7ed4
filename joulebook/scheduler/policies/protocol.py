"""What a scheduling policy is.

It is a frozen subclass of `Policy`, whose fields are the keys of [policies.NAME], and which overrides the steps that it
needs. Register the class in the entry-point group `joulebook.policies`. A decision takes the steps in the order below,
and each step for all the composed policies in the order of their names. A policy reads `plan.snapshot` and nothing
else: no clock, no file, and no memory of an earlier decision.
"""

from msgspec import Struct

from joulebook.core.power import CapChange
from joulebook.scheduler.decisions import Decisions, Limit, Priority, Start, Switch, Wait
from joulebook.scheduler.plan import Plan
from joulebook.scheduler.profile import Profile, Resource
from joulebook.scheduler.snapshot import Allowance, Forecast, Level, Node, Nodes, Pending, Pool, Running, Snapshot

__all__ = [
    "Allowance",
    "CapChange",
    "Decisions",
    "Forecast",
    "Level",
    "Limit",
    "Node",
    "Nodes",
    "Pending",
    "Plan",
    "Policy",
    "Pool",
    "Priority",
    "Profile",
    "Resource",
    "Running",
    "Snapshot",
    "Start",
    "Switch",
    "Wait",
]


class Policy(Struct, frozen=True, kw_only=True):
    def order(self, plan: Plan) -> None:
        """Sorts `plan.queue`."""

    def constrain(self, plan: Plan) -> None:
        """Adds to `plan.resources`, in each of which a job must fit."""

    def defer(self, plan: Plan) -> None:
        """Takes jobs out of this decision with `plan.wait`."""

    def start(self, plan: Plan) -> None:
        """Starts jobs. One of the composed policies does so, and `easy` where none does."""

    def adjust(self, plan: Plan) -> None:
        """Limits devices and switches nodes, once the starts are known."""
