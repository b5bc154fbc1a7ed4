import pytest

from joulebook.budget.priority import Standings
from joulebook.core.accounts import NEUTRAL_FACTOR, Share
from joulebook.core.settings import settings_from

TWO_CLUSTERS = {"clusters": [{"name": "north"}, {"name": "south"}]}


def factor(ranked_on, asked_on, tables):
    share = Share("alice", "physics", 900.0, 0.1, 0.8, 600.0, cluster=ranked_on)
    return Standings([share], [], [], settings_from(tables)).of("alice", "physics", asked_on).factor


def test_waste_on_one_cluster_costs_nothing_on_another():
    assert factor("north", "north", TWO_CLUSTERS) == 0.1
    assert factor("north", "south", TWO_CLUSTERS) == NEUTRAL_FACTOR


@pytest.mark.parametrize(("ranked_on", "asked_on", "tables"), [(None, "south", TWO_CLUSTERS), ("north", None, {})])
def test_a_share_or_a_job_that_names_no_cluster_goes_with_any(ranked_on, asked_on, tables):
    assert factor(ranked_on, asked_on, tables) == 0.1
