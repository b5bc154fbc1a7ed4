import datetime
import ipaddress
import json
import resource
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from joulebook.core.errors import JoulebookError
from joulebook.watcher.service import Task, Timers
from tests.support.simulated_node import every, power, sampled
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=watcher"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate, pem = builder.add_extension(address, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def test_over_tls_a_collector_keeps_its_batches_until_it_trusts_the_watcher(tmp_path, joulebook):
    write_certificate(tmp_path)
    settings = ALONE + '[watcher]\ntls_cert_file = "cert.pem"\ntls_key_file = "key.pem"\nca_file = "cert.pem"'
    spool = tmp_path / "spool"
    with Watcher(tmp_path, settings, verify=ssl.create_default_context(cafile=tmp_path / "cert.pem")) as watcher:
        collect = ["collect", *watcher.flags("collector"), "--duration", 0.1, "--sys-root", tmp_path]
        wary = joulebook(*collect, "--spool", spool)
        assert (wary.returncode, len(list(spool.iterdir()))) == (0, 1)
        assert "certificate" in wary.stderr and "ca_file" in wary.stderr
        assert joulebook(*collect, "--spool", spool, "--config", watcher.config).returncode == 0
        assert list(spool.iterdir()) == []

        # With no room for a single byte in its spool, it still delivers.
        def no_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

        cramped = joulebook(*collect, "--config", watcher.config, preexec_fn=no_room)
        assert cramped.returncode == 0 and "wait in memory" in cramped.stderr
        assert "joulebook_watcher_batches_total 3.0" in watcher.get("/metrics").text
        assert watcher.stop() == 0
    assert "Traceback" not in watcher.log


@pytest.mark.slow
def test_a_collector_does_not_wait_long_for_a_watcher_that_hangs(tmp_path, joulebook):
    (tmp_path / "token").write_text("jb_secret")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        flags = ["--watcher", f"http://127.0.0.1:{mute.getsockname()[1]}", "--token-file", tmp_path / "token"]
        flags += ["--spool", tmp_path / "spool", "--sys-root", tmp_path, "--interval", 0.1, "--batch", 0.1]
        assert joulebook("collect", *flags, "--duration", 2, timeout=25).returncode == 0
    assert len(list((tmp_path / "spool").iterdir())) > 4


def test_a_full_disk_is_named_and_the_watcher_goes_on_once_there_is_room(tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("this kernel allows no file system of the test's own")
    disk = tmp_path / "disk"
    script = 'cd "$0" && mount -t tmpfs -o size=16m none "$0" && cp ./joulebook.db "$0" && cd / && exec "$@"'
    prefix = [*isolated, "sh", "-c", script, disk]
    watcher = Watcher(tmp_path, ALONE, prefix=prefix, db=disk / "joulebook.db")
    watcher.token("collector"), watcher.token()
    blocks = sampled(every(10, 6000), [power("node", 400)])
    with watcher:
        assert watcher.post(blocks.pop()).status_code == 200
        filler = Path(f"/proc/{watcher.process.pid}/root{disk}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**25))
        refused = next(reply for reply in map(watcher.post, blocks) if reply.status_code != 200)
        assert refused.status_code == 507 and "is full" in refused.json()["detail"]
        health = watcher.get("/healthz", "")
        assert health.status_code == 503 and "the disk is full" in health.text
        filler.unlink()
        assert watcher.post(blocks[-1]).status_code == 200
        wait_for(lambda: watcher.get("/healthz", "").json()["status"] == "ok")
    assert "Traceback" not in watcher.log


def test_a_task_that_fails_is_logged_once_and_runs_again(caplog):
    outcomes = [None, JoulebookError("away"), JoulebookError("away")]

    def run(_):
        if outcomes and (error := outcomes.pop()):
            raise error

    timers = Timers([Task("flaky", 0.01, run)])
    timers.start()
    wait_for(lambda: timers.states[0].last_success_s)
    timers.close()
    assert (timers.states[0].failures, timers.states[0].failing) == (2, False)
    assert caplog.text.count("the task flaky failed: away") == 1


def test_a_taken_port_and_an_unusable_certificate_are_explained(tmp_path, joulebook):
    config = tmp_path / "config.toml"
    config.write_text(ALONE)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = joulebook("serve", "--config", config, "--listen", taken.getsockname()[1], timeout=120)
    assert done.returncode == 1 and "--listen" in done.stderr
    config.write_text(ALONE + '[watcher]\ntls_cert_file = "config.toml"')
    done = joulebook("serve", "--config", config, "--listen", 0, timeout=120)
    assert done.returncode == 2 and "PEM certificate" in done.stderr


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--role user", "--user"),
        ("--role admin --nodes n1", "--role collector"),
        ("--role collector --nodes n[9-1]", "backwards"),
        ("--role admin --expires 2001-01-01", "future"),
        ("--role admin --expires soon", "90d"),
    ],
)
def test_a_token_that_makes_no_sense_is_not_made(joulebook, tmp_path, flags, hint):
    done = joulebook("token", "create", "--db", tmp_path / "a.db", *flags.split())
    assert (done.returncode, done.stdout) == (2, "") and hint in done.stderr
    assert not (tmp_path / "a.db").exists()


def test_a_token_is_revoked_from_its_file_as_an_editor_saves_it(joulebook, tmp_path):
    db, file = tmp_path / "new" / "a.db", tmp_path / "token"
    made = joulebook("token", "--db", db, "create", "--role", "collector", "--nodes", "n[1-4]", "--expires", "90d")
    file.write_text(made.stdout, encoding="utf-8-sig", newline="\r\n")
    assert joulebook("token", "revoke", "--token-file", file, "--db", db).returncode == 0
    (token,) = json.loads(joulebook("token", "list", "--db", db, "--format", "json").stdout)["tokens"]
    assert (token["nodes"], token["state"]) == ("n[1-4]", "revoked")


@pytest.mark.slow
def test_without_the_flag_it_listens_where_the_settings_say(tmp_path, joulebook):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (config := tmp_path / "config.toml").write_text(f'{ALONE}[watcher]\nlisten = "127.0.0.1:{port}"')
        done = joulebook("serve", "--config", config, timeout=120)
    assert done.returncode == 1 and str(port) in done.stderr
