import pytest

from joulebook.core.errors import SettingsError
from joulebook.io.secrets import read_secret


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n\n"])
def test_a_secret_reads_alike_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "secret").write_bytes(f"pä ss{ending}".encode(encoding))
    assert read_secret(tmp_path / "secret") == "pä ss"


@pytest.mark.parametrize(
    "content", [b"", b"\n", b"hush\nmore", b"hush\x00", b"hush\xff", "hush".encode("utf-16"), b"hush" * 5000], ids=len
)
def test_a_wrong_file_is_named_and_not_quoted(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(SettingsError, match="secret") as caught:
        read_secret(tmp_path / "secret")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(("mode", "warnings"), [(0o644, 1), (0o640, 0)])
def test_a_file_that_all_can_read_draws_one_warning(tmp_path, caplog, mode, warnings):
    file = tmp_path / "secret"
    file.write_text("hush")
    file.chmod(mode)
    assert read_secret(file) == read_secret(file) == "hush"
    assert len(caplog.records) == warnings
