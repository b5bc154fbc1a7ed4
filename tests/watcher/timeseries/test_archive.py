import random
import time
from contextlib import ExitStack, suppress

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from pytest import approx

from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.core.errors import SettingsError
from joulebook.core.jobs import JobQuery
from joulebook.core.samples import MAX_COUNT, Block, Series
from joulebook.store.samples import chunk_extents, read_blocks
from joulebook.store.summaries import read_reports
from joulebook.watcher.job_series import job_series
from joulebook.watcher.tasks import timeseries_tasks
from joulebook.watcher.timeseries import status
from joulebook.watcher.timeseries.archive import MAX_MISSES, Archive, read_back
from joulebook.watcher.timeseries.lines import outline_of, sample_lines
from joulebook.watcher.timeseries.server import Server, ServerError
from joulebook.watcher.timeseries.stream import Stream
from tests.support.browser import chromium, tab
from tests.support.simulated_node import NODE, START_S, Work, counter, every, power, sampled
from tests.support.stored import ledger_of, rows_of
from tests.support.victoria import DAY_S, LONG_AGO, Front
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher
from tests.watcher.timeseries.test_stream import figures, ingest


class Lab:
    """A site with one node, in front of stand-ins for a cluster's two doors."""

    def __init__(self, open_books, victoria, node, insert, select):
        self.victoria, self.node, self.insert, self.select = victoria, node, insert, select
        self.table = {"url": insert.url, "read_url": select.url, "tenant": "12:3", "archive": True}
        self.books = open_books(**self.table)
        self.now_s = time.time()

    def blocks(self, since=LONG_AGO, length=2400, **options):
        self.work = [
            Work("1", 2, 1.7, since + 33, since + length - 200, usage={"resident_bytes": lambda at: int(at) * 4099}),
            Work("2", 1, 0.3, since + 500, since + 1000),
        ]
        meters = [
            counter("node", lambda at: 7e10 + 311.123457 * (at - since) + 900 * ((at - since) // 70)),  # 17 digits
            counter("cpu", 120.3, wraps_at_j=262_143.32885),
            power("memory", lambda at: None if at % 70 < 30 else 20 + at % 7),
        ]
        times = [at + 0.003 for at in every(10, since + length, since)]
        node = replace(NODE, name=self.node)
        blocks = sampled(times, meters, self.work, node=node, booted=since - 1000, **options)
        return [replace(block, metrics={"inlet": [ms % 977 / 7 for ms in block.times_ms]}) for block in blocks]

    def store(self, blocks):
        self.books.put_jobs([job.listed(node_list=self.node) for job in self.work])
        ingest(self.books, blocks)
        self.books.catch_up()
        self.books.compact(2**60, 2**60)

    def check(self, times=1, after_s=601):
        self.victoria.flush()
        for _ in range(times):
            self.now_s += after_s
            Archive(self.books, lambda: self.now_s).check()

    def wait_until_held(self):
        """Until the server shows every chunk."""
        with self.books.database.read() as connection:
            blocks = list(read_blocks(connection, chunk_extents(connection, ("", self.node))).values())
        self.wait_for_blocks(blocks)

    def wait_for_blocks(self, blocks):
        self.victoria.flush()
        with Server(self.books.site.settings) as server:
            wait_for(lambda: list(read_back(server, ("", self.node), list(map(outline_of, blocks)))) == blocks)

    def settle(self):
        """Checks until no chunk waits."""
        for _ in range(20):
            with suppress(ServerError):
                self.check()
                if "unsettled" not in figures(self.books):
                    return
        raise AssertionError(figures(self.books))

    def chunks_after_expiry(self):
        Books(self.books.database, self.books.site.settings, lambda: self.now_s + 2 * DAY_S).expire()
        return len(rows_of(self.books, "chunks"))

    def charts(self):
        with self.books.database.read() as connection:
            return [job_series(connection, self.books.site, one) for one in read_reports(connection, JobQuery())]


@pytest.fixture
def lab(open_books, victoria, request):
    with Front(victoria, "/insert/12:3/influx") as insert, Front(victoria, "/select/12:3/prometheus") as select:
        yield Lab(open_books, victoria, "".join(filter(str.isalpha, request.node.name)).lower(), insert, select)


def sources(charts):
    return {point.source for series in charts for point in series.points}


def test_every_digit_comes_back(lab):
    rng = random.Random(1)
    times_ms = [(START_S + LONG_AGO) * 1000 + 10_007 * at for at in range(60)]
    columns = {
        f"digits_{n}": [rng.randrange(10 ** (n - 1), min(10**n, MAX_COUNT)) for _ in times_ms] for n in range(1, 20)
    }
    columns |= {"mixed": [rng.choice([None, 0, 1, 10**12 - 1, 10**12, 2**53 + 1]) for _ in times_ms]}
    columns |= {"odd name,=": [MAX_COUNT - at for at in range(60)]}
    metrics = {"a": [rng.choice([None, -0.1 - 0.2, 1e-300, 1e300, rng.random()]) for _ in times_ms]}
    series = [Series("of a newer kind", ("x", "y"), 0, 60, columns)]
    block = Block(replace(NODE, name=lab.node), "boot", times_ms, list(range(60)), series, metrics)
    with Server(lab.books.site.settings) as server:
        server.write([*sample_lines(block, exact=True)] * 2)
    lab.wait_for_blocks([block])
    (rounded,) = lab.victoria.export(f'{{node="{lab.node}",__name__=~".*digits_18"}}')
    assert not set(map(int, rounded["values"])) >= set(columns["digits_18"])


@pytest.mark.parametrize("hour", [3, 17.7, 23.7], ids=["morning", "evening", "midnight"])
def test_charts_that_are_read_back_equal_the_databases(lab, hour):
    lab.store(lab.blocks(LONG_AGO + int(hour * 3600)))
    before, charges = lab.charts(), ledger_of(lab.books)
    Stream(lab.books).send()
    written = len(lab.insert.requests)
    lab.wait_until_held()
    lab.check(2)
    assert len(lab.insert.requests) == written
    assert lab.chunks_after_expiry() < figures(lab.books)["archived"]
    assert (lab.charts(), sources(before)) == (before, {"samples"})

    # The audit still balances, and neither a job's changed record nor `recompute` takes charges away.
    lab.books.put_jobs([lab.work[1].listed(node_list=lab.node, cpus=2)])
    lab.books.catch_up()
    assert ledger_of(lab.books) == charges
    assert audit_database(lab.books.database, lab.books.site.settings).balanced
    lab.books.mark_for_recomputing(START_S + LONG_AGO, START_S + LONG_AGO + DAY_S, charges_too=True)
    lab.books.catch_up()
    assert ledger_of(lab.books) == charges


def test_samples_stay_until_they_were_given_back_twice_with_time_between(lab):
    lab.store(lab.blocks())
    assert lab.chunks_after_expiry() == 3
    for after_s in (601, 601, 599):  # written, seen, and too soon
        lab.check(after_s=after_s)
        lab.wait_until_held()
        assert lab.chunks_after_expiry() == 3
    lab.victoria.forget(f'joulebook_sample_job_cpu_ms{{node="{lab.node}"}}')  # as a crash would
    for _ in range(2):  # written again, and seen
        lab.check()
        lab.wait_until_held()
        assert lab.chunks_after_expiry() == 3
    lab.check()
    assert lab.chunks_after_expiry() == 0


def test_a_server_that_acknowledges_and_stores_nothing_frees_nothing(lab):
    lab.store(lab.blocks(LONG_AGO))
    lab.now_s += DAY_S  # clear of other tests' probes
    lab.insert.answer = lambda *_: 204
    Stream(lab.books).send()
    lab.check()
    for _ in range(MAX_MISSES + 1):
        with pytest.raises(ServerError, match="does not give them back"):
            lab.check()
    assert lab.chunks_after_expiry() == 3
    assert "stay in the database" in status.problems(lab.books.database, True, lab.now_s)[0]
    lab.insert.answer = lambda *_: None
    lab.settle()
    assert (lab.chunks_after_expiry(), status.problems(lab.books.database, True, lab.now_s)) == (0, [])


def test_a_late_batch_is_written_and_checked_before_its_chunk_leaves(lab):
    blocks = lab.blocks()
    lab.store(blocks[:5] + blocks[6:])
    lab.settle()
    lab.store([blocks[5]])
    before = lab.charts()
    assert lab.chunks_after_expiry() == 3
    lab.settle()
    assert (lab.chunks_after_expiry(), lab.charts()) == (0, before)


def test_a_batch_that_comes_after_its_day_has_left_is_streamed_and_not_charged_twice(lab, caplog):
    """The counters had bridged its minute already."""
    blocks = lab.blocks()
    lab.store(blocks[:5] + blocks[6:])
    lab.settle()
    assert lab.chunks_after_expiry() == 0
    charges = ledger_of(lab.books)
    lab.store([blocks[5]])
    Stream(lab.books).send()
    assert (ledger_of(lab.books), "are not charged" in caplog.text) == (charges, False)
    lab.wait_for_blocks([blocks[5]])


@pytest.mark.parametrize("trouble", ["old", "stepped"])
def test_what_the_server_cannot_hold_is_kept_in_the_database(lab, trouble):
    lab.books = Books(lab.books.database, replace(lab.books.site.settings, retention=_for_ever(lab)))
    if trouble == "old":  # beyond its retention, which it does not say
        lab.store(lab.blocks(LONG_AGO - 100 * DAY_S))
    else:  # two samples at one millisecond
        lab.store(lab.blocks(clock=lambda at: at - 50 * (at > LONG_AGO + 1200)))
    before = lab.charts()
    lab.settle()
    assert figures(lab.books)["kept"] > 0
    assert (lab.chunks_after_expiry(), lab.charts(), sources(before)) == (0, before, {"samples"})


def _for_ever(lab):
    return replace(lab.books.site.settings.retention, samples_days=0, charges_days=0)


@pytest.mark.parametrize("trouble", ["away", "lost"])
def test_charges_stand_in_for_samples_that_do_not_come_back(lab, trouble):
    lab.store(lab.blocks())
    before = lab.charts()
    lab.settle()
    assert lab.chunks_after_expiry() == 0
    lab.select.requests.clear()
    if trouble == "away":
        lab.select.answer = lambda *_: 503
    else:
        lab.victoria.forget(f'joulebook_sample_meter_power_mw{{node="{lab.node}"}}')
    after = lab.charts()
    assert (sources(after), {series.unread for series in after}, len(lab.select.requests)) == ({"charges"}, {True}, 2)
    assert list(map(_joules, after)) == approx(list(map(_joules, before)))


def _joules(series):
    return sum(sum(point.watts.values()) * point.covered_s for point in series.points)


def test_receipts_go_with_the_sites_retention_and_half_a_slot_is_not_charted(lab):
    lab.store(lab.blocks())
    lab.settle()
    assert lab.chunks_after_expiry() == 0
    lab.now_s = START_S + LONG_AGO + 30 * DAY_S + 1800
    lab.check(after_s=0)
    assert len(rows_of(lab.books, "series_receipts")) == 1
    long = max(lab.charts(), key=_joules)
    assert ([point.source for point in long.points[:2]], long.unread) == (["charges"] * 2, False)
    assert max(sum(point.watts.values()) for point in long.points) < 500


def test_an_archive_that_would_never_be_read_is_refused(open_books):
    with Front() as front, pytest.raises(SettingsError, match="more than local_days"):
        timeseries_tasks(open_books({"samples_days": 1}, url=front.url, archive=True))


def test_the_job_page_draws_the_same_charts_from_the_server(lab, tmp_path):
    lab.store(lab.blocks())
    table = f'url = "{lab.insert.url}"\nread_url = "{lab.select.url}"\ntenant = "12:3"\ntimeout_s = 60\n'
    hardware = "[[hardware]]\ncores = 4\nmemory_gb = 16\nidle_watts = 100\nmax_watts = 400\n"
    with ExitStack() as stack:
        # It only reads back, so that the test decides when the samples leave.
        watcher = Watcher(tmp_path, f"{ALONE}{hardware}[timeseries]\n{table}", db=tmp_path / "books.db")
        stack.enter_context(watcher)
        signed = {"Authorization": f"Bearer {watcher.token()}"}
        opened = stack.enter_context(tab(stack.enter_context(chromium()), watcher.url, extra_http_headers=signed))

        def drawn(note):
            opened.open("/jobs/1")
            expect(opened.page.locator("#series-note")).to_contain_text(note, timeout=60_000)
            charts = opened.page.locator("#charts .js-plotly-plot")
            expect(charts).to_have_count(4, timeout=60_000)
            return charts.evaluate_all("all => all.map(chart => chart.data.map(one => [one.name, one.x, one.y]))")

        before = drawn("in steps of about 10 s")
        lab.settle()
        assert lab.chunks_after_expiry() == 0
        lab.select.requests.clear()
        assert drawn("in steps of about 10 s") == before
        assert lab.select.requests and len(before[0][0][2]) > 200
        lab.select.answer = lambda *_: 503
        assert drawn("did not give the samples back") != before


def test_a_site_sets_the_time_between_the_readings_and_the_days_that_samples_stay(lab, open_books):
    lab.books = open_books(**lab.table, settle_s=5)
    lab.store(lab.blocks())
    for _ in range(3):  # written, seen, and seen again
        lab.check(after_s=6)
        lab.wait_until_held()
    settled, lab.books = lab.books, open_books(**lab.table, local_days=20)
    assert lab.chunks_after_expiry() == 3
    lab.books = settled
    assert lab.chunks_after_expiry() == 0
