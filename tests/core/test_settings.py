from datetime import date

import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.settings import load_settings

EVERY_FIXED_KEY = """
[site]
timezone = "Europe/London"
pue = 1.2
[carbon]
intensity = 250  # g/kWh, °C
basis = "lifecycle"
[[hardware]]
nodes = "n[01-16]"
cores = 64
memory_gb = 256
idle_watts = 200
max_watts = 840
[rules]
min_elapsed_s = 600
[manager]
kind = "auto"
[mail]
domain = "example.org"
[fairshare]
algorithm = "fair-tree"
half_life_days = 7
waste_malus = 1.5
tree = "assoc.txt"
[budgets]
when_exhausted = "hold"
[power]
cap_watts = 20000
[feedback]
mode = "advise"
"""


def written(tmp_path, text, encoding="utf-8", newline="\n"):
    path = tmp_path / "site.toml"
    path.write_text(text, encoding=encoding, newline=newline)
    return path


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_a_file_that_is_not_utf_8_is_refused_with_its_line(tmp_path, encoding, line):
    with pytest.raises(SettingsError, match=f"line {line} is not UTF-8"):
        load_settings(written(tmp_path, "[site]\n# Zürich\n", encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    settings = load_settings(written(tmp_path, EVERY_FIXED_KEY, encoding, "\r\n"))
    assert (settings.site.pue, settings.hardware[0].max_watts, str(settings.zone)) == (1.2, 840, "Europe/London")
    assert settings.path("GB.csv") == tmp_path / "GB.csv"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[site]\npeu = 1.2", "site.peu is not a setting. Did you mean pue?"),
        (
            "[[hardware]]\n[[hardware]]\nidle_wats = 1",
            "hardware[1].idle_wats is not a setting. Did you mean idle_watts?",
        ),
        ("[carbn]\nintensity = 1", "carbn is not a setting. Did you mean carbon?"),
        ("pue = 1.2", "Did you mean pue under [site]?"),
        ("[[hardware]]\nmax_watts = 1.200", "max_watts: the point in 1.200 could mark decimals or thousands"),
        ("hardware = [{idle_watts = 250, max_watts = 2.125}]", "Write 2125 or 2.1250"),
        ("[[power.groups]]\ncap_watts = 150.000", "cap_watts: the point in 150.000"),
        (
            "[cost]\ncurrency = 'EUR'\n[[clusters]]\nname = 'a'\ncost.price_per_kwh = 25",
            "cluster a: price_per_kwh is 25",
        ),
        ("[site]\npue = 0.5", "site.pue: Expected float >= 1"),
        ("[carbon]\nintensity = nan", "carbon.intensity: nan is not a usable number"),
        ("[[hardware]]\ncores = 'many'", "hardware[0].cores: Expected int, got str"),
        ("[[hardware]]\nidle_watts = 9\nmax_watts = 1", "idle_watts (9.0) is past max_watts (1.0)"),
        ("[[hardware]]\nnodes = 'n[1-999999999]'", "more than 200,000 hosts"),
        ("[site]\ntimezone = 'Mars/Olympus'", "'Mars/Olympus' is not a time zone"),
        ("[site\n", "line 1"),
        ("a = " + "[" * 5000, "too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    with pytest.raises(SettingsError, match=r"site\.toml") as caught:
        load_settings(written(tmp_path, text))
    assert message in str(caught.value)


def test_a_value_can_carry_the_dates_on_which_it_changed(tmp_path):
    settings = load_settings(written(tmp_path, "[site]\npue = [{since = 2026-01-01, value = 1.3}]"))
    assert (settings.site.pue[0].since, settings.site.pue[0].value) == (date(2026, 1, 1), 1.3)


def test_the_flag_beats_the_variable_and_that_beats_the_users_folder(tmp_path, monkeypatch):
    for name, pue in (("joulebook/config.toml", 1.1), ("named.toml", 1.2), ("flag.toml", 1.3)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"[site]\npue = {pue}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("JOULEBOOK_CONFIG", str(tmp_path / "named.toml"))
    assert (load_settings(tmp_path / "flag.toml").site.pue, load_settings().site.pue) == (1.3, 1.2)
    monkeypatch.delenv("JOULEBOOK_CONFIG")
    assert load_settings().site.pue == 1.1


@pytest.fixture
def on_top_of_the_sites(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(
        '[site]\npue = 1.3\ntimezone = "Asia/Tokyo"\n[carbon]\nfile = "grid.csv"\n[[hardware]]\ncores = 8\n'
        '[watcher]\nurl = "https://head:9741"\nca_file = "cert.pem"\nmunge_user = "joulebook"\n'
        '[store]\ndb = "books.db"\n[feedback]\nsite_factor = false'
    )
    (tmp_path / "joulebook").mkdir()
    monkeypatch.setattr("joulebook.core.settings.SITE_FILE", tmp_path / "site.toml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("JOULEBOOK_CONFIG", raising=False)

    def load(own):
        (tmp_path / "joulebook/config.toml").write_text(own)
        return load_settings()

    return load


def test_a_users_own_file_does_not_hide_the_sites(on_top_of_the_sites, tmp_path):
    settings = on_top_of_the_sites('[site]\npue = 1.1\n[watcher]\ntoken_file = "mine"\n[[hardware]]\ncores = 4')
    assert (settings.site.pue, settings.site.timezone, settings.watcher.url) == (1.1, "Asia/Tokyo", "https://head:9741")
    assert [entry.cores for entry in settings.hardware] == [4, 8]
    paths = map(settings.path, (settings.watcher.ca_file, settings.carbon.file, settings.watcher.token_file))
    assert list(paths) == [tmp_path / "cert.pem", tmp_path / "grid.csv", tmp_path / "joulebook/mine"]
    assert (settings.store.db, settings.feedback.site_factor) == (None, True)


def test_a_users_own_grid_or_watcher_takes_nothing_of_the_sites(on_top_of_the_sites):
    settings = on_top_of_the_sites('[carbon]\ncountry = "FR"\n[watcher]\nurl = "https://other"')
    assert (settings.carbon.file, settings.watcher.munge_user, settings.watcher.ca_file) == (None, None, None)


def test_wrong_settings_exit_2(joulebook, tmp_path):
    done = joulebook("audit", "x", "--config", tmp_path / "absent.toml")
    assert (done.returncode, done.stdout) == (2, "")
    assert "absent.toml cannot be read" in done.stderr


def test_three_decimals_are_decimals_where_thousands_could_not_be_meant(tmp_path):
    text = "[[hardware]]\nidle_watts = 187.500  # max_watts = 1.200\ngpu_idle_watts = 25.000\noff_watts = 5.2500"
    (entry,) = load_settings(written(tmp_path, text)).hardware
    assert (entry.idle_watts, entry.gpu_idle_watts, entry.off_watts) == (187.5, 25, 5.25)
