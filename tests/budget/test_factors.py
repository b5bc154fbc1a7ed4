import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulebook.budget.fairshare.factors import Classic, FairTree, Owner, Tree, standings
from joulebook.budget.fairshare.usage import Usage
from joulebook.core.accounts import Association
from joulebook.core.settings.feedback import FairShare


def tree_of(accounts, users):
    """Accounts are (name, parent, shares), and users (name, account, shares, usage)."""
    listed = [Association(account=name, parent=parent, shares=shares) for name, parent, shares in accounts]
    listed += [Association(account=account, user=name, shares=shares) for name, account, shares, _ in users]
    return Tree(listed, {(name, account): usage for name, account, _, usage in users})


def factors(algorithm, accounts, users):
    tree = tree_of(accounts, users)
    return {user: algorithm(tree).factor(leaf) for (user, _), leaf in tree.leaves.items()}


def test_slurms_published_example_of_the_classic_formula():
    accounts = [("A", "root", 40), ("B", "A", 30), ("C", "A", 10), ("D", "root", 60), ("E", "D", 25), ("F", "D", 35)]
    users = [("u1", "B", 1, 0.2), ("u2", "C", 1, 0.25), ("u3", "C", 1, 0), ("u4", "E", 1, 0.25), ("u5", "F", 1, 0)]
    # The example's usage is of the whole machine, and adds up to 0.7.
    found = factors(Classic, accounts, [*users, ("rest", "root", 0, 0.3)])
    published = {"u1": 0.408479, "u2": 0.022097, "u3": 0.125, "u4": 0.5, "u5": 0.749154, "rest": 0}
    assert found == pytest.approx(published, abs=1e-6)


def test_the_published_example_of_flux_accounting():
    banks = [("account1", "root", 1000), ("account2", "root", 100), ("account3", "root", 10)]
    published = {
        ("leaf.3.1", "account3", 100, 0): 1.0,
        ("leaf.3.2", "account3", 10, 1): 0.857143,
        ("leaf.2.1", "account2", 100000, 8): 0.714286,
        ("leaf.2.2", "account2", 10000, 3): 0.571429,
        ("leaf.1.3", "account1", 100000, 10): 0.428571,
        ("leaf.1.1", "account1", 10000, 100): 0.285714,
        ("leaf.1.2", "account1", 1000, 11): 0.142857,
    }
    expected = {user[0]: factor for user, factor in published.items()}
    assert factors(FairTree, banks, list(published)) == pytest.approx(expected, abs=1e-6)


def test_equal_users_share_a_rank_even_if_their_sums_differ_in_the_last_digit():
    users = [("a", "root", 1, 0.1 + 0.2), ("b", "root", 1, 0.3), ("c", "root", 2, 0.6), ("d", "root", 1, 9)]
    assert factors(FairTree, [], users) == {"a": 1, "b": 1, "c": 1, "d": 0.25}


def test_a_user_equal_to_an_account_ranks_with_its_best_user():
    users = [("a", "root", 1, 10), ("b", "x", 1, 3), ("c", "x", 1, 7)]
    assert factors(FairTree, [("x", "root", 1)], users) == {"a": 1, "b": 1, "c": 1 / 3}


def test_equal_accounts_pool_their_users():
    users = [("a", "x", 1, 1), ("b", "x", 1, 9), ("c", "y", 1, 4), ("d", "y", 1, 6)]
    assert factors(FairTree, [("x", "root", 1), ("y", "root", 1)], users) == {"a": 1, "c": 0.75, "d": 0.5, "b": 0.25}


def test_a_tree_of_any_depth_or_with_a_loop_is_ranked():
    chain = [(f"a{n}", f"a{n + 1}", 1) for n in range(3000)] + [("a3000", "a0", 1)]
    for algorithm in (FairTree, Classic):
        found = factors(algorithm, chain, [("deep", "a0", 1, 5), ("new", "root", 1, 0)])
        assert found["new"] == 1 > found["deep"] > 0


@st.composite
def sites(draw):
    shares, names, accounts = st.none() | st.integers(0, 5), ["root"], []
    for number in range(draw(st.integers(0, 5))):
        accounts.append((f"a{number}", draw(st.sampled_from(names)), draw(shares)))
        names.append(f"a{number}")
    count, usages = draw(st.integers(1, 8)), st.integers(0, 6) | st.integers(0, 10**6)
    return accounts, [(f"u{n}", draw(st.sampled_from(names)), draw(shares), draw(usages)) for n in range(count)]


@given(sites())
def test_an_accounts_usage_is_the_sum_of_its_childrens(site):
    tree = tree_of(*site)
    assert tree.root.usage_j == sum(usage for *_, usage in site[1])
    for leaf in tree.leaves.values():
        for account in leaf.line()[:-1]:
            assert account.usage_j == sum(child.usage_j for child in account.children)


@given(sites(), st.integers(1, 10**6), st.sampled_from([FairTree, Classic]))
def test_more_usage_never_raises_a_factor(site, more, algorithm):
    accounts, ((name, account, shares, usage), *others) = site
    before = factors(algorithm, accounts, site[1])
    after = factors(algorithm, accounts, [(name, account, shares, usage + more), *others])
    assert 0 <= after[name] <= before[name] + 1e-12 <= 1 + 1e-12


@given(sites(), st.sampled_from([FairTree, Classic]))
def test_the_factor_without_the_malus_is_that_of_a_whole_round_without_it(site, algorithm):
    # Ties between accounts are left out, since there the short cut gives the best case.
    accounts, users = site[0], [(*user[:3], (user[3] + 1) * 1.1 ** (n + 1) ** 0.5) for n, user in enumerate(site[1])]
    accounts = [(name, parent, shares if shares != 0 else 1) for name, parent, shares in accounts]
    (name, account, shares, usage), *others = users
    tree = tree_of(accounts, [(name, account, shares, usage * 3.7), *others])
    found = algorithm(tree).factor(tree.leaves[name, account], usage * 2.7)
    assert found == pytest.approx(factors(algorithm, accounts, users)[name])


def rows(listed, usages):
    found = standings(listed, {Owner(*owner): Usage(0, joules) for owner, joules in usages.items()}, FairShare(), 0)
    return {(share.cluster, share.user, share.account): (share.usage_j, share.factor) for share, _ in found}


def test_each_cluster_is_ranked_by_itself():
    listed = [Association(account="x", user=user, cluster=cluster, shares=1) for user in "ab" for cluster in "pq"]
    assert rows(listed, {("p", "a", "x"): 5, ("q", "b", "x"): 7}) == {
        ("p", "a", "x"): (5, 0.5),
        ("p", "b", "x"): (0, 1),
        ("q", "a", "x"): (0, 1),
        ("q", "b", "x"): (7, 0.5),
    }


def test_jobs_without_a_cluster_or_an_account_go_to_the_only_one_and_strangers_join_the_tree():
    listed = [Association(account="x", user="a", cluster="p", shares=1)]
    assert rows(listed, {("", "a", ""): 5, ("p", "a", "x"): 1, ("p", "b", "y"): 2, ("", "c", ""): 9}) == {
        ("p", "b", "y"): (2, 1),
        ("p", "a", "x"): (6, 2 / 3),
        ("p", "c", None): (9, 1 / 3),
    }
