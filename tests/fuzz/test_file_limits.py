"""Each limit on a file in docs/reports.md, at it and just past it."""

import gzip
import json
import os
import re
import socket
import zipfile
from random import Random

import msgspec
import pytest
import zstandard

from joulebook.core.codec import encode_block
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import Block, Series
from tests.fuzz import seeds
from tests.fuzz.capped import MIB, refusal, with_stated_size, workbook, works
from tests.fuzz.targets import SHEET, frame, payload, workbook_members

HEADER = b"JobID|JobName|State|Elapsed|NCPUS|NodeList\n"
ROW = b"7|%s|COMPLETED|01:00:00|4|%s\n"
DUMP = HEADER + ROW % (b"fit", b"n1")

pytestmark = pytest.mark.slow


@pytest.fixture
def file(tmp_path):
    def write(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def nested(seed, levels):
    """The listing with one more key at its top, which makes it that deep."""
    return seed.rstrip()[:-1] + b', "x": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


def nested_instances(levels):
    job = {"id": 1, "t_submit": 1772355000, "state": "SCHED"}
    document = {"jobs": [job]}
    for _ in range(levels):
        document = {"jobs": [job | document]}
    return json.dumps(document).encode()


def sheets(count):
    book = workbook_members()["xl/workbook.xml"]
    sheet = re.search(rb"<sheet .*?/>", book)[0]
    return workbook(changed={"xl/workbook.xml": book.replace(sheet, sheet * count)})


def cell_in_column(number):
    return workbook(b'<row r="9">%s<c><v>1</v></c></row>' % (b"<c/>" * (number - 1)))


REFUSED_PAST = {
    "line": (lambda n: DUMP + b"x" * n + b"\n", 1_000_000, "1,000,000 characters, the limit"),
    "title": (lambda n: b"a title\n" * n + DUMP, 99, "header"),
    "slurm-depth": (lambda n: nested(seeds.SLURM_JSON[0], n), 100, "100 levels deep, the limit"),
    "other-depth": (lambda n: nested(seeds.KUBERNETES[0], n), 100, "100 levels deep, the limit"),
    "instances": (nested_instances, 8, "more than 8 deep"),
    "sheets": (sheets, 256, "256 sheets, the limit"),
    "sheet-rows": (lambda n: workbook(b'<row r="%d"><c/></row>' % n), 2**20, "1,048,576 rows, the limit"),
    "sheet-columns": (cell_in_column, 1000, "1,000 columns"),
}


@pytest.mark.parametrize(("make", "limit", "words"), REFUSED_PAST.values(), ids=REFUSED_PAST)
def test_a_listing_is_read_at_a_limit_and_refused_past_it(file, make, limit, words):
    assert json.loads(works("report", file(make(limit)), "--format", "json").partition("\njoulebook:")[0])["jobs"]
    assert words in refusal("report", file(make(limit + 1)))


SKIPPED_PAST = {
    "hosts": (lambda n: ROW % (b"big", b"n[1-%d]" % n), 200_000, "200,000 hosts"),
    "delimiters": (lambda n: ROW % (b"big" + b"|a" * n, b"n1"), 200, "200"),
    "line-breaks": (lambda n: ROW % (b"big" + b"\na" * n, b"n1"), 200, "6 are expected"),
}


@pytest.mark.parametrize(("make", "limit", "words"), SKIPPED_PAST.values(), ids=SKIPPED_PAST)
def test_a_row_is_read_at_a_limit_and_skipped_past_it(file, make, limit, words):
    works("report", file(DUMP + b"8" + make(limit)), "--strict")
    assert words in refusal("report", file(DUMP + b"8" + make(limit + 1)), "--strict", "--format", "csv")


def test_brackets_in_a_text_are_no_nesting(file):
    name = '\\"' + "[" * 200 + "]" * 200 + "\\"
    job = json.loads(seeds.SLURM_JSON[0])["jobs"][0] | {"name": name, "account": name}
    assert name[2:-1] in works("report", file(json.dumps({"jobs": [job]}).encode()), "--format", "csv")


def test_a_json_file_past_1_gib_is_refused_unread(file):
    os.truncate(path := file(seeds.SLURM_JSON[0] + b" " * MIB), 2**30 + 1)
    assert "1 GiB, the limit" in refusal("report", path)


@pytest.mark.parametrize(
    ("start", "filling"),
    [(DUMP, b"#" * 65535 + b"\n"), (seeds.SLURM_JSON[0], b" "), (frame(b"\1"), b"\0")],
    ids=range(3),
)
def test_a_gzip_bomb_is_refused(file, start, filling):
    bomb = gzip.compress(start) + gzip.compress(filling * (8 * MIB // len(filling))) * 256
    assert "400 times its size, the limit" in refusal("report", file(bomb))


def test_a_dump_of_one_row_repeated_is_no_bomb(file):
    row = ROW % (b"fit" + Random(1).randbytes(100).hex().encode(), b"n1")
    assert "fit" in works("report", file(gzip.compress(HEADER + row * (5 * MIB // len(row)))))


def test_a_zip_bomb_is_refused(file):
    styles = "xl/styles.xml"
    bomb = {styles: b"<a>" + b"<b/>" * (8 * MIB) + b"</a>"}
    packed = workbook(changed=bomb)
    assert "100 times its size, the limit" in refusal("report", file(packed))
    assert "1 GiB, the limit" in refusal("report", file(with_stated_size(packed, styles, 2**30)))
    assert "not an xlsx workbook" in refusal("report", file(with_stated_size(packed, styles, 1000)))
    assert "xlsx does not allow" in refusal("report", file(workbook(packing=zipfile.ZIP_BZIP2)))


def test_entities_that_multiply_in_a_workbook_are_refused(file):
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    sheet = f'<!DOCTYPE worksheet [<!ENTITY e0 "text">{entities}]>'.encode() + workbook_members()[SHEET]
    assert "not an xlsx workbook" in refusal("report", file(workbook(b"&e10;", {SHEET: sheet})))


def recording(*payloads):
    return b"".join(map(frame, [b"\1", *payloads]))


def test_a_zstd_bomb_in_a_recording_is_refused(file):
    assert "the limit is 8 MiB" in refusal("report", file(recording(payload(bytes(8 * MIB + 1)))))
    unsized = b"\1\0" + zstandard.ZstdCompressor(write_content_size=False).compress(bytes(16 * MIB))
    assert "does not state its expanded size" in works("report", file(recording(unsized)))


def test_a_recording_of_many_blocks_that_each_expand_a_lot_is_refused(file):
    columns = {f"c{number}": [0] * 100 for number in range(100)}
    series = [Series("new", (str(number),), 0, 100, columns) for number in range(600)]
    block = Block(NodeInfo("n1"), "boot", list(range(100)), list(range(100)), series)
    bomb = recording(*[payload(msgspec.msgpack.encode(block))] * 500)
    assert "1,000 times its size, the limit" in refusal("report", file(bomb))


def test_a_recording_may_have_100_unusable_blocks(file):
    good = encode_block(Block(NodeInfo("n1"), "boot", [1], [1], []))
    assert "left out 100" in works("report", file(recording(good, *[b"\1\0bad"] * 100)))
    assert "100 unusable blocks, the limit" in refusal("report", file(recording(good, *[b"\1\0bad"] * 101)))


def test_settings_may_have_4_mib(file):
    works("report", file(DUMP), "--config", file(b"#" * (4 * MIB), "config.toml"))
    assert "4 MiB, the limit" in refusal("report", file(DUMP), "--config", file(b"#" * (4 * MIB + 1), "config.toml"))


def test_a_secret_past_16_kib_is_refused(file):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "16 KiB" in refusal("report", "--watcher", url, "--token-file", file(b"x" * (16 * 1024 + 1)))


def test_a_carbon_file_past_a_million_rows_is_refused(file):
    file(b"time,gCO2eq/kWh\n" + b"1772355000,1\n" * 1_000_001, "carbon.csv")
    config = file(b'[carbon]\nfile = "carbon.csv"\n', "config.toml")
    assert "1,000,000 rows" in refusal("report", file(DUMP), "--config", config)


def test_the_limits_of_files_and_periods_for_a_database(file, tmp_path):
    database = ("--db", tmp_path / "books.db")
    long_jobs = (
        b"JobID|State|Start|End|NCPUS\n1|COMPLETED|2020-01-01|2021-12-30|1\n2|COMPLETED|2020-01-01|2022-01-02|1\n"
    )
    assert re.search(r"Read 1 job .*job 2 ran for over 2 years", works("import", file(long_jobs), *database), re.DOTALL)

    meter = file(b"time,register_kwh\n" + b"1772355000,1\n" * 1_000_001)
    assert "1,000,000 rows, the limit" in refusal("statement", *database, "--import-meter", meter)
    works("statement", *database, "--since", "1994-01-01", "--until", "2024-01-01")
    assert "30 years" in refusal("statement", *database, "--since", "1994-01-01", "--until", "2024-01-03")

    budgets = b"".join(b"a%d,1,2026-01-01,2027-01-01\n" % number for number in range(20_001))
    assert "20,000" in refusal("budget", "load", file(b"account,kwh,since,until\n" + budgets), *database)


def test_a_job_script_is_read_up_to_line_10_000(file):
    def script(line):
        return file(b"#\n" * (line - 1) + b"#SBATCH -n 4 -t 60\n")

    works("estimate", script(10_000))
    assert "10,000 lines" in refusal("estimate", script(10_001))


def test_a_value_of_1e10_in_a_trace_is_skipped(file):
    trace = file(seeds.SWF + b"4 10000000000 0 1 1 -1 -1 1 9 -1 1 1 1 1 1 1 -1 -1\n")
    assert "1e+10, the limit" in works("replay", trace, "--policy", "fcfs")
