"""Names come out right in every encoding, however short or long the file."""

import gzip
import io
import json
from datetime import UTC

import pytest

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.series_file import read_series_file
from joulebook.analyzer.meter_file import read_meter_file
from joulebook.budget.budgets_file import read_budget_file
from joulebook.core.errors import InputError
from joulebook.core.settings import settings_from
from joulebook.io.inputs import HEAD_BYTES, decode, head, open_input, text_lines
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm.sacct import read_dumps
from tests.support.slurm_dumps import read, utc

ENCODINGS = {
    **{name: (name, "") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "utf-16, big-endian": ("utf-16-be", "\ufeff"),
}
WESTERN = ["é", "Müller", "søren", "Šárka’s", "€5", "½×²", "ÉÈÀ"]
OTHERS = ["実験", "Łukasz", "Иван", "🔥"]
DUMP = "JobID|JobName|State|Elapsed|NCPUS\n1|{0}|COMPLETED|01:00:00|4\n2|b|COMPLETED|02:00:00|4\n"


@pytest.fixture(params=ENCODINGS)
def saved(request):
    """Each name that the encoding has, with the bytes of a text that holds it, of odd and of even length."""
    encoding, mark = ENCODINGS[request.param]
    names = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    return lambda form: [
        (name, (mark + form.replace("{0}", name) + end).encode(encoding)) for name in names for end in ("", "\n")
    ]


def test_a_dump_of_three_lines(saved):
    for name, data in saved(DUMP):
        assert [job.name for job in read(data).jobs] == [name, "b"]


def test_a_listing_in_json(saved):
    for name, data in saved(json.dumps({"jobs": [{"job_id": 1, "name": "{0}", "time": {"elapsed": 5}}]})):
        assert [job.name for job in read(data).jobs] == [name]


def test_a_budget_file_of_three_lines(saved, tmp_path):
    for name, data in saved("account;kwh;since;renews;reason\nx;1,5;2026-01-01;month;{0}\ngéo;2;2026-01-01;month;b\n"):
        (tmp_path / "f").write_bytes(data)
        budgets = read_budget_file(str(tmp_path / "f"), UTC)
        assert [(one.account, one.limits.kwh, why) for one, why in budgets] == [("x", 1.5, name), ("géo", 2, "b")]


def test_a_carbon_series_and_a_meter_file_of_three_lines(saved, tmp_path):
    settings = settings_from({"carbon": {"file": str(tmp_path / "f")}})
    first_s = utc("2026-03-01")
    for _, data in saved("time,intensity,note\n2026-03-01T00:00Z,210,{0}\n2026-03-01T01:00Z,190.5,\n"):
        (tmp_path / "f").write_bytes(data)
        assert read_series_file(settings, Assumptions())[0] == [(first_s, 210), (first_s + 3600, 190.5)]
    for _, data in saved("time,register_kwh,note\n2026-03-01,1\xa0000,{0}\n2026-03-02,1\xa0002,\n"):
        (tmp_path / "f").write_bytes(data)
        (reading,) = read_meter_file(str(tmp_path / "f"), UTC, None, None)
        assert (reading.start_s, reading.energy_j) == (first_s, 7.2e6)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_only_name_beyond_ascii_can_come_late(saved, tmp_path, pack):
    for name, data in saved(("x" * 99 + "\n") * 2000 + "{0}"):
        (tmp_path / "f").write_bytes(pack(data))
        with open_input(str(tmp_path / "f")) as stream:
            assert list(text_lines(stream, "f"))[2000:] == [(2001, name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_no_character_is_cut_where_a_read_ends(encoding, shift):
    lines = ["x" * shift, *["é実🔥" * 9 + "ab"] * (HEAD_BYTES // 20)]
    stream = io.BytesIO("\n".join(lines).encode(encoding))
    assert decode(head(stream)).split("\n")[:2] == lines[:2]
    assert [line for _, line in text_lines(stream, "f")] == lines


def test_bytes_that_fit_no_encoding_do_not_cost_the_job():
    assert [job.id for job in read(DUMP.encode().replace(b"{0}", b"a\x81\xff")).jobs] == ["1", "2"]


def test_a_stray_byte_in_a_commands_answer_spoils_no_other_name():
    answer = DUMP.format("café").encode().replace(b"|b|", b"|b\xc3|")
    listing = read_dumps([Source("sacct", io.BytesIO(answer), "utf-8")], ReadOptions(zone=UTC))
    assert [job.name for job in listing.jobs] == ["café", "b\ufffd"]


def test_a_stray_byte_spoils_no_other_name_on_its_line():
    line = '{"user": "Müller", "name": "caf#", "account": "物理"}'
    assert decode(line.encode().replace(b"#", b"\xc3")) == line.replace("#", "Ã")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_refused_with_the_cause(encoding):
    with pytest.raises(InputError, match="without a byte order mark"):
        read(DUMP.encode(encoding))


@pytest.mark.parametrize("other", [b"b\xc3", "Müller".encode("cp1252")])
def test_a_line_of_a_saved_file_that_is_not_utf_8_spoils_no_other(other):
    saved = DUMP.format("café").encode().replace(b"|b|", b"|" + other + b"|")
    assert [job.name for job in read(saved).jobs] == ["café", other.decode("cp1252")]
