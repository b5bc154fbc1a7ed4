import os

import pytest

from joulebook.io.files import replacing


def test_a_reader_finds_the_old_file_until_the_new_is_whole_and_the_mode_is_kept(tmp_path):
    path = tmp_path / "feed"
    path.write_bytes(b"old")
    path.chmod(0o640)
    with replacing(path) as draft:
        draft.write(b"new")
        draft.flush()
        assert path.read_bytes() == b"old" and os.stat(draft.name).st_mode & 0o777 == 0o640
    assert path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o640
    assert os.listdir(tmp_path) == ["feed"]


def test_an_interrupted_write_leaves_the_file_and_no_draft(tmp_path):
    path = tmp_path / "feed"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write(b"ne")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["feed"]


def test_a_given_mode_wins_and_neither_the_file_nor_a_draft_left_behind_is_followed(tmp_path):
    other, path, left = tmp_path / "other", tmp_path / "mail", tmp_path / "mail.new"
    other.write_bytes(b"other")
    other.chmod(0o644)
    path.symlink_to(other)
    left.symlink_to(other)
    with replacing(path, draft=left, mode=0o600) as draft:
        draft.write(b"private")
    assert (path.read_bytes(), path.lstat().st_mode & 0o777, other.read_bytes()) == (b"private", 0o600, b"other")
    assert sorted(os.listdir(tmp_path)) == ["mail", "other"]
