import json

import pytest
from pytest import approx

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import COUNTRIES, Intensity, load_intensity
from joulebook.core.errors import SettingsError
from tests.support.estimates import START_S, at, job, mentions, report_of, settings_of
from tests.support.needs import shared

KILOWATT = "site.pue = 1\nhardware = [{cores = 32, idle_watts = 1000, max_watts = 1000}]\n"


def loaded(text, stored=()):
    assumptions = Assumptions()
    return load_intensity(settings_of("[carbon]\n" + text), assumptions, stored), assumptions.sentences()


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "grid.csv").write_text(text, encoding)
        return f"file = '{tmp_path / 'grid.csv'}'\n"

    return save


def hourly(intensity, hours, start_s=START_S):
    return [intensity.over(start_s + 3600 * hour, start_s + 3600 * (hour + 1))[0] for hour in range(hours)]


@pytest.mark.parametrize("country", ["FR", "fra", " France "])
def test_a_country_goes_by_code_or_name(country):
    intensity, _ = loaded(f"country = '{country}'")
    assert intensity.over(None, None) == (56.0, False)
    assert "2023" in intensity.source and "CC BY" in intensity.source


def test_the_countries_agree_with_their_source():
    source = json.loads(shared("data/carbon/owid-annual/global_energy_mix.json").read_text())
    for country in COUNTRIES:
        row = source[country.alpha_3]
        assert (country.g_per_kwh, country.year) == (approx(row["carbon_intensity"], abs=0.051), row["year"])


def test_an_unknown_country_names_the_nearest():
    with pytest.raises(SettingsError, match="Did you mean Germany"):
        loaded("country = 'Germny'")


def test_an_intensity_of_zero_is_kept():
    assert loaded("intensity = 0")[0].over(0, 1) == (0, False)


def test_a_provider_uses_stored_points_and_says_when_there_are_none():
    assert hourly(loaded("provider = 'neso'", [(START_S, 80), (START_S + 1800, 100)])[0], 1) == [90]
    intensity, assumptions = loaded("provider = 'neso'\nintensity = 200")
    assert hourly(intensity, 1) == [200]
    assert mentions(assumptions, "provider neso")


def test_duplicates_count_once_and_a_null_or_a_hole_is_never_zero():
    points = [(0, 100), (1, 150), (1, 200), (1, None), (2, None), (3, 300), (5, 400), (6, 400)]
    intensity = Intensity(50, "a test", [(START_S + 3600 * hour, value) for hour, value in points])
    assert hourly(intensity, 8) == [100, 200, 50, 300, 50, 400, 400, 50]


def test_a_series_may_change_its_resolution():
    points = [(3600 * n, 100) for n in range(4)] + [(14_400 + 900 * n, 200) for n in range(16) if n != 9]
    intensity = Intensity(0, "a test", points)
    assert hourly(intensity, 9, 0) == [100] * 4 + [200, 200, 150, 200, 0]


def test_carbon_is_integrated_over_the_jobs_own_hours(saved):
    file = saved("time,intensity\n2026-03-02T10:00Z,100\n2026-03-02T11:00Z,300\n2026-03-02T12:00Z,800\n")
    inside, past = job(start_s=START_S + 2700), job(id="9", start_s=START_S + 9000)
    report = report_of([inside, past], f"{KILOWATT}[carbon]\n{file}")
    assert [row.co2e_g for row in report.jobs] == approx([25 + 225, 400 + 200])
    assert mentions(report.assumptions, "during job 9. The average, 400 g/kWh")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zone", "year", "direct", "life_cycle"),
    [("GB", 2023, 128.56, 187.53), ("DE-LU", 2024, 273.93, 332.07), ("US-CAL-CISO", 2024, 168.46, 226.48)],
)
def test_electricity_maps_files_give_their_means(zone, year, direct, life_cycle):
    file = shared(f"data/carbon/electricitymaps-hourly/{zone}_{year}_hourly.csv.gz")
    for basis, mean in (("direct", direct), ("lifecycle", life_cycle)):
        intensity, assumptions = loaded(f"file = '{file}'\nbasis = '{basis}'\ntimezone = 'Asia/Tokyo'")
        year_s = at(f"{year}-01-01T00:00"), at(f"{year + 1}-01-01T00:00")
        assert (intensity.over(*year_s), assumptions) == ((approx(mean, abs=0.005), False), [])


def test_a_missing_hour_in_a_real_file_gets_the_average():
    intensity, _ = loaded(f"file = '{shared('data/carbon/opendc-2022/FR_2022.csv.gz')}'")
    assert intensity.over(at("2022-04-16T13:00"), at("2022-04-16T14:00")) == (approx(24.08, abs=0.005), True)


@pytest.mark.parametrize(
    "text",
    [
        "Datetime (UTC),Zone id,Carbon intensity gCO₂eq/kWh (direct),Carbon intensity gCO₂eq/kWh (Life cycle),"
        "Carbon-free energy percentage (CFE%)\n2026-03-02 10:00:00,GB,1,100.5,80\n2026-03-02 11:00:00,GB,2,200,80",
        "Grid\n\nDate;Time;gCO2/kWh\r\n02.03.2026;10:00;100,5\r\n\r\n02.03.2026;11:00;200\r\n",
        "date,hour,kg CO2e/kWh\n2026-03-02,11,0.2\n2026-03-02,10,0.1005",
        "from,to,forecast,actual,index\n2026-03-02T10:00Z,,1,100.5,low\n2026-03-02T11:00Z,,2,200,low",
        f"point_time,co2_lbs_per_mwh\n{START_S:.0f},221.5648\n{START_S + 3600:.0f},440.9249",
        "when,grams\n2026-03-02T11:00+01:00,100.5\n2026-03-02T12:00+01:00,200",
        "2026-03-02 10:00,100.5\n2026-03-02 11:00,200",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_layouts_read_alike(saved, text, encoding):
    assert hourly(loaded(saved(text, encoding))[0], 2) == approx([100.5, 200])


def test_the_hour_that_repeats_keeps_both_values(saved):
    file = saved("time,intensity\n" + "".join(f"2025-10-26 0{h}:00,{n}\n" for n, h in enumerate((1, 2, 2, 3), 1)))
    intensity, _ = loaded(file + "timezone = 'Europe/Paris'")
    assert hourly(intensity, 4, at("2025-10-25T23:00")) == [1, 2, 3, 4]


def test_a_bad_line_is_a_gap_and_is_named(saved):
    file = saved("time,intensity\n2026-03-02T10:00Z,100\n2026-03-02T11:00Z,-1\n2026-03-02T12:00Z,null\nsoon,5")
    intensity, assumptions = loaded(file + "country = 'FR'")
    assert hourly(intensity, 3) == [100, 56, 56]
    assert mentions(assumptions, "Line 3 of grid.csv was left out, like 1 more")


@pytest.mark.parametrize(
    ("text", "fix", "setting"),
    [
        ("time,intensity\n02/03/2026 10:00,100", 'dates = "dmy"', "dates = 'dmy'"),
        ("time,zone,intensity\n2026-03-02 10:00,FR,5\n2026-03-02 10:00,GB,100", "carbon.zone", "zone = 'gb'"),
        ("time,co2 a,co2 b\n2026-03-02 10:00,5,100", "intensity_column", "intensity_column = 'CO2 b'"),
        ("a,b,c\n5,2026-03-02 10:00,100", "time_column", "time_column = 'b'\nintensity_column = 'c'"),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_settles_it(saved, text, fix, setting):
    with pytest.raises(SettingsError, match=fix):
        loaded(saved(text))
    assert hourly(loaded(saved(text) + setting)[0], 1) == [100]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("time,intensity\n", "no usable intensity"),
        ("time,intensity\nsoon,5", "line 2"),
        ("time,intensity\n2026-03-02 10:00,100,5", "more cells"),
    ],
)
def test_an_unusable_file_names_the_cause(saved, text, cause):
    with pytest.raises(SettingsError, match=cause):
        loaded(saved(text))


def test_a_missing_file_is_a_fault_of_the_settings(tmp_path):
    with pytest.raises(SettingsError, match=r"carbon\.file: .* does not exist"):
        loaded(f"file = '{tmp_path}/none.csv'")


def two_hours(title, first, second, delimiter=","):
    return f"time,{title}\n{START_S},{first}\n{START_S + 3600},{second}\n".replace(",", delimiter)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (two_hours("intensity", 0.182, 0.171), "looks like kg/kWh"),
        (two_hours("intensity_avg_kwh", 0.9, 1.1), "looks like kg/kWh"),
        (two_hours("kg/kWh", 2, 18) + f"{START_S + 7200},20\n", "another unit"),
        (two_hours("intensity", "1.054", 980, ";"), "decimals or thousands"),
    ],
)
def test_a_series_whose_size_is_in_doubt_is_refused(saved, text, cause):
    with pytest.raises(SettingsError, match=cause):
        loaded(saved(text))


@pytest.mark.parametrize(
    ("text", "g_per_kwh"),
    [
        (two_hours("intensity g/kWh", 0.182, 0.171), 0.182),
        (two_hours("Carbon Intensity gCO₂eq/kWh (direct)", 0.5, 0), 0.5),
        (two_hours("intensity", 0, 0), 0),
        (two_hours("intensity", 0.5, 9), 0.5),
        (two_hours("intensity", "182.345", "171.002", ";"), 182.345),
        (two_hours("intensity kg/kWh", 0.182, 0.171), 182),
        (two_hours("intensity (kg CO2-eq per MWh)", 182, 171), 182),
        (two_hours("co2_lbs_per_mwh", 1000, 900), 453.592),
        (two_hours("intensity lb/kWh", 1, 0.9), 453.592),
        (two_hours("tCO2/MWh", 0.182, 0.171), 182),
        (two_hours("intensity g/MJ", 50, 40), 180),
        (two_hours("value,units", "1000,lbs_co2_per_mwh", "900,lbs_co2_per_mwh"), 453.592),
        (two_hours("intensity\n,kg/kWh", 0.182, 0.171), 182),
    ],
)
def test_a_series_is_read_in_the_unit_that_it_states(saved, text, g_per_kwh):
    assert hourly(loaded(saved(text))[0], 1) == [approx(g_per_kwh)]


def test_a_constant_that_looks_like_kilograms_needs_its_unit():
    for given, cause in (("0.25", "looks like kg/kWh"), ("250000", "Check the unit"), ("'low'", "with a unit")):
        with pytest.raises(SettingsError, match=cause):
            loaded(f"intensity = {given}")
    for given, g_per_kwh in (("'0.25 g/kWh'", 0.25), ("'0.25 kg/kWh'", 250), ("1.7", 1.7)):
        assert loaded(f"intensity = {given}")[0].average_g_per_kwh == g_per_kwh


@pytest.mark.parametrize("price", ["25", "[{since = 2026-01-01, value = 25}]"])
def test_a_price_that_looks_like_cents_is_refused(price):
    with pytest.raises(SettingsError, match="looks like cents"):
        settings_of(f"[cost]\nprice_per_kwh = {price}\ncurrency = 'EUR'")
    for currency in ("JPY", "cents"):
        assert settings_of(f"[cost]\nprice_per_kwh = {price}\ncurrency = '{currency}'").cost.price_per_kwh


def test_a_gap_in_direct_emissions_is_not_filled_with_a_life_cycle_average(saved):
    def filling(title, more=""):
        return hourly(loaded(saved(two_hours(title, 10, 20)) + f"country = 'FR'\n{more}")[0], 3)[2]

    assert filling("direct intensity") == filling("intensity", "basis = 'direct'") == 15
    assert (filling("intensity"), filling("direct intensity", "intensity = 30")) == (56, 30)
    settings = settings_of("[carbon]\nprovider = 'rte'\ncountry = 'FR'")
    assert load_intensity(settings, Assumptions(), [(START_S, 12)], "RTE", "direct").average_g_per_kwh == 12


def test_two_values_for_one_time_are_not_settled_in_silence(saved):
    text = two_hours("intensity", 100, 200)
    assert mentions(loaded(saved(f"{text}{START_S},150\n"))[1], "another value")
    assert not mentions(loaded(saved(f"{text}{START_S},100\n"))[1], "another value")
