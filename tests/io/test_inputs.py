import gzip
import subprocess
import sys
from random import Random

import pytest

from joulebook.core.errors import InputError, LimitError
from joulebook.io.inputs import ANY_RATIO_BYTES, HEAD_BYTES, head, open_input

DATA = b"".join(b"%d\n" % number for number in range(50_000))
PACKED = gzip.compress(DATA)


@pytest.mark.parametrize("content", [DATA, PACKED], ids=["plain", "gzip"])
def test_the_head_of_a_file_is_left_to_be_read(tmp_path, content):
    (tmp_path / "dump").write_bytes(content)
    with open_input(str(tmp_path / "dump")) as stream:
        assert (head(stream), stream.read()) == (DATA[: HEAD_BYTES - 4], DATA)


def test_a_pipe_is_gunzipped():
    script = "from joulebook.io.inputs import *; s = open_input('-'); print(len(head(s)), len(s.read()))"
    done = subprocess.run([sys.executable, "-c", script], input=PACKED, capture_output=True, check=True)
    assert done.stdout.split() == [b"%d" % (HEAD_BYTES - 4), b"%d" % len(DATA)]


@pytest.mark.parametrize(
    ("name", "words"), [("no", "not exist"), ("", "folder"), ("cut", "cut short"), ("bad", "damaged")]
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, words):
    (tmp_path / "cut").write_bytes(PACKED[:-50])
    (tmp_path / "bad").write_bytes(PACKED[:-8] + bytes(8))
    with pytest.raises(InputError, match=words), open_input(str(tmp_path / name)) as stream:
        stream.read()


@pytest.mark.parametrize("honest_bytes", [0, 200_000])
def test_a_gzip_bomb_is_refused_before_its_lines_are_parsed(tmp_path, honest_bytes):
    start = Random(1).randbytes(honest_bytes)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(start) + gzip.compress(b"\n" * 2**20) * 64)
    given_bytes = 0
    with pytest.raises(LimitError, match="limit for gzip"), open_input(str(tmp_path / "bomb.gz")) as stream:
        while piece := stream.read(2**16):
            given_bytes += len(piece)
    assert given_bytes <= (ANY_RATIO_BYTES if honest_bytes else 0)


def test_empty_lines_are_refused_however_loosely_they_are_packed(tmp_path):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"JobID|NCPUS\n" + b"\n" * 2**21, compresslevel=1))
    with pytest.raises(LimitError, match="lines that are empty"):
        open_input(str(tmp_path / "bomb.gz"))
