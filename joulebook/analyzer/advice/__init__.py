"""From a family's runs to each one's findings, and to one suggestion for them all."""

from joulebook.analyzer.advice.advising import Advisor, advise, jobs_by_user, rules_found, suggest
from joulebook.analyzer.advice.sizing import latest_run

__all__ = ["Advisor", "advise", "jobs_by_user", "latest_run", "rules_found", "suggest"]
