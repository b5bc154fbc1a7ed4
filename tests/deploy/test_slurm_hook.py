import shutil
import socket
import subprocess

from tests.support import needs


def test_an_address_without_a_scheme_gets_no_token_in_the_clear(tmp_path):
    needs.program("curl")
    hook = shutil.copy(needs.PROJECT / "deploy/slurm/joulebook-hook", tmp_path)
    (tmp_path / "token").write_text("jb_secret\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        (tmp_path / "hook.conf").write_text(
            f"watcher=127.0.0.1:{server.getsockname()[1]}\ntoken_file={tmp_path}/token\n"
        )
        subprocess.run(["/bin/sh", hook], env={"SLURM_JOB_ID": "1"}, check=True)
        with server.accept()[0] as connection:
            assert connection.recv(1) == b"\x16"  # the start of a TLS handshake
