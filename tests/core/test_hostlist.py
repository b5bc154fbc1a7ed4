import pytest

from joulebook.core.errors import InputError, LimitError
from joulebook.core.hostlist import count_hosts, expand_hosts, fold_hosts


@pytest.mark.parametrize(
    ("host_list", "hosts"),
    [
        ("n1", ["n1"]),
        ("n[08-10],gpu3", ["n08", "n09", "n10", "gpu3"]),
        ("omni[1,10-11]", ["omni1", "omni10", "omni11"]),
        ("r[1-2]n[1-2].x", ["r1n1.x", "r1n2.x", "r2n1.x", "r2n2.x"]),
        ("n[9-10]", ["n9", "n10"]),
        ("n[1-3]0.0.[1]", ["n10.0.1", "n20.0.1", "n30.0.1"]),
        ("r[1-2]100000000n", ["r1100000000n", "r2100000000n"]),
        pytest.param(f"n1,n{'9' * 5000}", ["n1", f"n{'9' * 5000}"], id="a number of 5,000 digits"),
    ],
)
def test_host_lists_expand_count_and_fold_back(host_list, hosts):
    assert list(expand_hosts(host_list)) == hosts
    assert count_hosts(host_list) == len(hosts)
    assert sorted(expand_hosts(fold_hosts(hosts))) == sorted(hosts)


@pytest.mark.parametrize("host_list", ["n[1-999999999999]", "a[1-1000]b[1-1000]", ",".join(["n[1-999]"] * 1000)])
def test_a_list_past_the_limit_is_refused_without_expanding_it(host_list):
    with pytest.raises(LimitError, match="200,000"):
        expand_hosts(host_list)


def test_a_range_of_long_names_is_refused_without_expanding_it():
    assert count_hosts("n" * 250 + "[1-200000]") == 200_000
    with pytest.raises(LimitError, match="256 characters"):
        expand_hosts("n" * 251 + "[1-200000]")


@pytest.mark.parametrize("host_list", ["n[1-", "n[1", "n[1,]", "n[3-1]", "@group", "n[[1]]", "a!b", "None assigned"])
def test_what_is_not_a_host_list_is_refused(host_list):
    with pytest.raises(InputError, match="host list"):
        expand_hosts(host_list)
