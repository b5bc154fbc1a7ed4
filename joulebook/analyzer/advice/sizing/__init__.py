"""Works out what a family should ask for next, from the bounds on what each of its runs needed."""

from joulebook.analyzer.advice.sizing.grounds import Grounds, latest_run
from joulebook.analyzer.advice.sizing.plan import Plan, make_plan

__all__ = ["Grounds", "Plan", "latest_run", "make_plan"]
