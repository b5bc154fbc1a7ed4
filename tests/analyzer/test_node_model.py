import numpy as np
import pytest

from benchmarks import power_model
from joulebook.analyzer.node_model import COEFFICIENTS, fitted_curve
from tests.support.estimates import fleet_of
from tests.support.needs import shared


@pytest.fixture(scope="module")
def servers():
    return power_model.read_servers(shared("data/powermodel/specpower/specpower.csv"))


def test_the_shipped_coefficients_are_the_fit(servers):
    assert np.array(COEFFICIENTS) == pytest.approx(np.array(power_model.fit(servers)), abs=1e-4)


def test_the_cross_validated_median_error_is_within_12_percent(servers):
    errors = power_model.cross_validated_errors(servers)
    assert errors.shape == (241, 11)
    assert np.median(errors) <= 0.12
    assert np.median(power_model.green_algorithms_errors(servers)) == pytest.approx(0.204, abs=0.0005)


def test_settings_with_sockets_tdp_and_memory_alone_are_within_12_percent(servers):
    entry = "[[hardware]]\nsockets = {0.sockets}\ncpu_tdp_watts = {0.cpu_tdp_watts}\nmemory_gb = {0.memory_gb}"
    curves = [fleet_of(entry.format(server)).model("n1").curve_watts for server in servers]
    assert np.median(power_model.errors(servers, curves)) <= 0.12


def test_the_curve_never_dips():
    curve = fitted_curve(15, 4096)
    assert list(curve) == sorted(curve)
