import random

import pytest

from joulebook.core.power import Consumer
from joulebook.scheduler.device_limits import Cap, share


def node(name, watts, limit=None, job=None):
    return Consumer(name=name, watts=watts, min_watts=100, max_watts=500, limit_watts=limit, job=job)


def site(cap_watts, members="ab", other_watts=0, name="site"):
    return Cap(name=name, cap_watts=cap_watts, members=list(members), other_watts=other_watts)


def limits(nodes, *caps):
    return {name: limit.watts for name, limit in share(nodes, caps).limits.items()}


def rounds(needs, caps, count, given=None):
    """The limits after each round, for nodes that draw what they need or what they are allowed."""
    history = [given or {}]
    for _ in range(count):
        now = history[-1]
        history.append(limits([node(n, min(w, now.get(n, w)), now.get(n)) for n, w in needs.items()], *caps))
    return history[1:]


def test_under_the_cap_no_one_is_limited():
    assert limits([node("a", 400), node("b", 400)], site(800)) == {}


def test_unused_headroom_goes_first():
    assert limits([node("a", 500), node("b", 150)], site(600)) == {"a": 438, "b": 162}


def test_an_idle_node_counts_at_its_draw_even_below_its_lowest_limit():
    assert limits([node("a", 500), node("b", 50)], site(454)) == {"a": 400, "b": 100}


def test_the_busy_get_the_same_part_of_their_own_range():
    large = Consumer(name="b", watts=2000, min_watts=400, max_watts=2000)
    assert limits([node("a", 500), large], site(1600, other_watts=100)) == {"a": 300, "b": 1200}


def test_a_cap_out_of_reach_gives_the_lowest_limits_and_says_by_how_much():
    sharing = share([node("a", 500), node("b", 500)], [site(150)])
    assert [limit.watts for limit in sharing.limits.values()] == [100, 100]
    assert sharing.short_watts == {"site": 50}


def test_a_rack_over_its_cap_limits_no_other_rack():
    sharing = share([node(name, 500) for name in "abc"], [site(2000, "abc"), site(600, name="rack")])
    assert {name: (one.watts, one.cap) for name, one in sharing.limits.items()} == dict.fromkeys("ab", (300, "rack"))


def test_what_a_tight_rack_cannot_use_goes_to_the_others():
    given = limits([node(name, 500) for name in "abcd"], site(1200, "abcd"), site(400, name="rack"))
    assert given == {"a": 200, "b": 200, "c": 400, "d": 400}


def test_a_job_that_is_slowed_in_one_rack_leaves_its_power_elsewhere_to_other_jobs():
    nodes = [node("a", 500, job="1"), node("b", 500, job="1"), node("c", 500, job="2")]
    given = limits(nodes, site(900, "abc"), site(200, "a", name="rack"))
    assert given == {"a": 200, "b": 200, "c": 500}


def test_limits_that_bite_stay_and_go_when_the_cap_rises():
    needs = {"a": 450, "b": 400}
    lowered = rounds(needs, [site(600)], 5)
    assert lowered == [{"a": 300, "b": 300}] * 5
    assert rounds(needs, [site(700)], 1, lowered[-1]) == [{"a": 350, "b": 350}]
    assert rounds(needs, [site(950)], 3, lowered[-1])[-1] == {}


@pytest.mark.slow(keep=66)
@pytest.mark.parametrize("seed", range(200))
def test_any_tree_settles_under_its_caps_and_wastes_little(seed):
    chance = random.Random(seed)
    needs = {name: chance.choice([60, 500, chance.uniform(100, 500)]) for name in "abcdefgh"}
    caps = [site(chance.uniform(450, 2000), members, name=members) for members in ("abcd", "efgh")]
    caps.append(site(chance.uniform(900, 3500), needs))
    history = rounds(needs, caps, 12)
    assert history[-1] == history[-2] == history[-3]
    assert all(100 <= watts <= 500 for given in history for watts in given.values())
    drawn = {name: min(watts, history[-1].get(name, watts)) for name, watts in needs.items()}
    used = {cap.name: sum(drawn[name] for name in cap.members) / cap.cap_watts for cap in caps}
    assert max(used.values()) <= 1 + 1e-9
    for name in needs:
        if drawn[name] < needs[name]:
            assert max(used[cap.name] for cap in caps if name in cap.members) > 0.9
