import gzip
import io
import re
import struct
import zlib

import msgspec
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from joulebook.core.codec import MAX_EXPANDED_BYTES, decode_block, encode_block
from joulebook.core.errors import InputError, JoulebookError, LimitError
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import MeterReading, Sample, Series
from joulebook.io.recording import MAGIC, RecordingWriter, is_recording, read_recording
from tests.support.blocks import pack_samples
from tests.support.needs import PROJECT


def block(energies=(5_000_000, 6_000_000), first_ms=0):
    samples = [
        Sample(
            time_ms=1_700_000_000_000 + first_ms + 10_000 * index,
            uptime_ms=1000 + first_ms + 10_000 * index,
            meters=(MeterReading(sensor="rapl", name="package-0", domain="cpu", energy_uj=energy),),
        )
        for index, energy in enumerate(energies)
    ]
    return pack_samples(NodeInfo("n1"), "b", samples)


BLOCKS = [block(first_ms=20_000 * number) for number in range(3)]


def wire(value, form=0):
    return bytes([1, form]) + zstandard.compress(msgspec.msgpack.encode(value))


def frame(payload):
    return MAGIC + struct.pack(">II", len(payload), zlib.crc32(payload)) + payload


def write(path, blocks):
    with RecordingWriter(path) as writer:
        for one in blocks:
            writer.write(one)
    return path.read_bytes()


def read(data):
    return list(read_recording(io.BytesIO(data), "a.jbr"))


@given(st.lists(st.none() | st.integers(0, 2**63 - 1), min_size=1, max_size=20))
def test_a_block_comes_back_as_it_was(energies):
    assert decode_block(encode_block(block(energies))) == block(energies)


def test_a_rising_counter_takes_under_three_bytes_a_sample():
    assert len(encode_block(block([10**15 + n * 10**9 + n * n % 97 for n in range(1000)]))) < 3000


def test_a_value_out_of_range_is_unknown_and_spoils_nothing_else():
    assert decode_block(encode_block(block([-1, 2**64, 3]))).series[1].columns == {"energy_uj": [None, None, 3]}


@given(st.integers(0, 200), st.integers(0, 255), st.booleans())
def test_a_changed_block_is_read_or_refused_and_never_crashes(index, byte, form):
    packed = bytearray(msgspec.msgpack.encode(block()))
    packed[index % len(packed)] = byte
    try:
        decoded = decode_block(bytes([1, form]) + zstandard.compress(bytes(packed)))
    except InputError:
        return
    assert decode_block(encode_block(decoded)) == decoded


@pytest.mark.parametrize(
    "changes",
    [
        {"uptimes_ms": [5, 5]},
        {"uptimes_ms": [5, 10**12]},
        {"times_ms": [1]},
        {"times_ms": [1, 2**62]},
        {"node": NodeInfo("n1", cores=0)},
        {"node": NodeInfo("a\nb")},
        {"metrics": {"fan": [1.0, float("nan")]}},
        {"series": [Series("job", ("1",), 1, 2, {})]},
        {"series": [Series("job", ("1",), 0, 2, {"cpu_ms": [1]})]},
        {"series": [Series("job", ("1",), 0, 1, {"cpu_ms": [-1]})]},
        {"series": [Series("job", ("1",), 0, 1, {})] * 2},
        {"series": [Series("step", ("1",), 0, 1, {})]},
        {"series": [Series("meter", ("a", "b"), 0, 1, {}, {"domain": "cpu", "priority": "x"})]},
    ],
)
def test_an_inconsistent_block_is_refused(changes):
    with pytest.raises(InputError):
        decode_block(wire(replace(block(), **changes)))


def test_unknown_kinds_and_columns_pass():
    future = replace(block(), series=[Series("fan", ("a", "b", "c"), 0, 1, {"rpm": [1]})])
    assert decode_block(wire(future)) == future


def test_expansion_is_limited():
    with pytest.raises(LimitError, match="8 MiB"):
        decode_block(b"\1\0" + zstandard.compress(bytes(MAX_EXPANDED_BYTES + 1)))


def test_a_recording_cut_anywhere_is_read_up_to_the_cut_and_can_be_continued(tmp_path, caplog):
    path = tmp_path / "a.jbr"
    ends = [len(write(path, blocks)) for blocks in ([], BLOCKS[:1], BLOCKS[1:2])]
    data = path.read_bytes()
    for cut in range(0, len(data), 3):
        whole = BLOCKS[: sum(end <= cut for end in ends[1:])]
        if cut >= len(MAGIC):
            caplog.clear()
            assert read(data[:cut]) == whole
            assert ("cut off" in caplog.text) == (cut not in ends)
        path.write_bytes(data[:cut])
        assert read(write(path, BLOCKS[2:])) == whole + BLOCKS[2:]


def test_a_damaged_byte_loses_at_most_its_frame(tmp_path, caplog):
    data = write(tmp_path / "a.jbr", BLOCKS)
    for index in range(len(data)):
        caplog.clear()
        found = read(data[:index] + bytes([data[index] ^ 0x55]) + data[index + 1 :])
        assert len(found) >= 2
        assert all(one in BLOCKS for one in found)
        assert caplog.messages


def test_joined_and_gzipped_recordings(tmp_path, caplog):
    data = write(tmp_path / "a.jbr", BLOCKS)
    assert read(data + data) == BLOCKS * 2
    assert not caplog.messages
    with gzip.open(io.BytesIO(gzip.compress(data)[:-20])) as stream:
        assert list(read_recording(stream, "a.gz")) == BLOCKS[:2]
    assert "cut off" in caplog.text


def test_a_flood_of_false_frames_is_refused():
    with pytest.raises(LimitError):
        read((MAGIC + struct.pack(">II", 2**21, 0)) * 2**18)


def test_a_newer_version_is_refused_by_reader_and_writer(tmp_path):
    (tmp_path / "a.jbr").write_bytes(frame(b"\2"))
    for attempt in (lambda: read(frame(b"\2")), lambda: RecordingWriter(tmp_path / "a.jbr")):
        with pytest.raises(InputError, match=r"version 2.*Upgrade"):
            attempt()


def test_the_writer_refuses_another_file_and_a_second_writer(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(JoulebookError, match="not a recording"):
        RecordingWriter(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
    with RecordingWriter(tmp_path / "a.jbr"), pytest.raises(JoulebookError, match="another collector"):
        RecordingWriter(tmp_path / "a.jbr")


def test_the_documented_vector_is_read():
    data = bytes.fromhex(re.search(r"```hex\n(.*?)```", (PROJECT / "docs/collector.md").read_text(), re.DOTALL)[1])
    assert is_recording(data)
    assert read(data) == [block()]
