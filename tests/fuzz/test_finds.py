"""What the fuzzer has found. Its host lists are in tests/core/test_hostlist.py."""

import io
import json
from datetime import UTC

import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.settings import Settings, settings_from
from joulebook.managers.lookup import read_listings
from joulebook.managers.protocol import ReadOptions, Source
from tests.fuzz import seeds
from tests.managers.cases import kubernetes


def read(data):
    return read_listings([Source("listing", io.BytesIO(data))], ReadOptions(zone=UTC), Settings())


@pytest.mark.parametrize("price", [1.7e308, 10**400, 5e-324], ids=range(3))
def test_a_setting_that_would_make_a_figure_infinite_is_refused(price):
    with pytest.raises(SettingsError, match=r"cost.price_per_kwh: .* from 1e-12 to 1e\+18"):
        settings_from({"cost": {"price_per_kwh": price}})


@pytest.mark.parametrize("digits", [401, 5000])
def test_an_oar_node_may_have_any_number_in_its_name(digits):
    names = ["n1", "n" + "9" * digits]
    times = {"submission_time": 1772355000, "start_time": 1772355600, "stop_time": 1772359200}
    job = {"id": 1, "state": "Terminated", "assigned_resources": [1, 2], "assigned_network_address": names, **times}
    assert [one.node_list for one in read(json.dumps({"1": job}).encode()).jobs] == [",".join(names)]


@pytest.mark.parametrize("year", ["0001", "9999"])
def test_a_pod_with_an_impossible_time_is_skipped_and_changes_no_other(year):
    odd = kubernetes.made("odd", {"phase": "Running", "startTime": f"{year}-01-01T00:00:00Z"})
    listing = read(kubernetes.listing([*kubernetes.PODS, odd]))
    assert listing.jobs == read(seeds.KUBERNETES[0]).jobs
    assert ["before 1970 or after 2102" in row.reason for row in listing.skipped] == [True]
