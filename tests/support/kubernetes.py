"""A real API server and etcd on loopback. No kubelet runs, so a test says what became of each pod."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property

from tests.support.needs import PROJECT, program
from tests.support.waiting import wait_for

GATE = "joulebook/admission"
MANIFESTS = PROJECT / "deploy/kubernetes"


def stamp(time_s):
    return datetime.fromtimestamp(int(time_s), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(name, namespace="physics", *, user="alice", gates=(), requests=None, **spec):
    container = {"name": "main", "image": "example", "resources": {"requests": requests or {"cpu": "2"}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": {"user": user}},
        "spec": {
            "restartPolicy": "Never",
            "containers": [container],
            "schedulingGates": [{"name": gate} for gate in gates],
            **spec,
        },
    }


def ended_status(start_s, end_s, exit_code=0, reason=None):
    terminated = {"exitCode": exit_code, "reason": reason, "finishedAt": stamp(end_s)}
    container = {"name": "main", "image": "example", "imageID": "", "state": {"terminated": terminated}}
    phase = "Failed" if exit_code else "Succeeded"
    return {"phase": phase, "startTime": stamp(start_s), "containerStatuses": [container]}


class Cluster:
    def __init__(self, folder, url):
        self.folder, self.url, self.ca_file = folder, url, folder / "certs/apiserver.crt"

    def kubectl(self, *words, token="administrator", check=True, **options):
        flags = ["--kubeconfig=/dev/null", f"--cache-dir={self.folder}/cache", f"--server={self.url}"]
        flags += [f"--certificate-authority={self.ca_file}", f"--token={token}"]
        done = subprocess.run([program("kubectl"), *flags, *words], capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def create(self, *objects, **options):
        return self.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, objects)), **options)

    def set_status(self, name, status, namespace="physics"):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", name, "-n", namespace, "--subresource=status", "--type=merge", "-p", patch)

    def get(self, name, namespace="physics"):
        return json.loads(self.kubectl("get", "pod", name, "-n", namespace, "-o", "json").stdout)

    def gates(self, name, namespace="physics"):
        return [gate["name"] for gate in self.get(name, namespace)["spec"].get("schedulingGates", ())]

    @cached_property
    def token_file(self):
        """With the rights that the manifest gives the watcher, and no more."""
        path = self.folder / "watcher.token"
        path.touch(mode=0o600)
        path.write_text(self.kubectl("create", "token", "watcher", "-n", "joulebook").stdout)
        return path

    @property
    def manager(self):
        """The table [manager]."""
        files = {"rest_token_file": str(self.token_file), "rest_ca_file": str(self.ca_file)}
        return {"kind": "kubernetes", "rest_url": self.url, "poll_s": 0.5, "labels_enforced": True, **files}

    @property
    def settings(self):
        return "[manager]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.manager.items())


@contextmanager
def kubernetes_lab(folder):
    """With the watcher's manifest, the node n1 and the namespaces physics and biology. Nobody has alice's rights."""
    folder.mkdir(exist_ok=True)
    (folder / "tokens.csv").write_text("administrator,administrator,1,system:masters\nalice,alice,2,users\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "sa.key", "2048"], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    etcd = [program("etcd"), "--data-dir=etcd", "--unsafe-no-fsync", "--listen-peer-urls=unix://peer:0"]
    etcd += ["--listen-client-urls=unix://etcd:0", "--advertise-client-urls=unix://etcd:0"]
    server = [program("kube-apiserver"), "--etcd-servers=unix://etcd:0", f"--secure-port={port}", "--cert-dir=certs"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--service-account-key-file=sa.key", "--service-account-signing-key-file=sa.key"]
    server += ["--service-account-issuer=https://localhost", "--disable-admission-plugins=ServiceAccount"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for words in (etcd, server):
            process = stack.enter_context(subprocess.Popen(words, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
        cluster = Cluster(folder, f"https://127.0.0.1:{port}")
        wait_for(
            lambda: cluster.ca_file.exists() and cluster.kubectl("get", "--raw=/readyz", check=False).stdout == "ok",
            lambda: f"the API server:\n{(folder / 'log').read_text()[-3000:]}",
            240,
        )
        cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "watcher.yaml")
        named = [("Namespace", "physics", {}), ("Namespace", "biology", {})]
        named += [("Node", "n1", {"status": {"capacity": {"cpu": "8", "memory": "16Gi", "nvidia.com/gpu": "2"}}})]
        cluster.create(
            *({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **more} for kind, name, more in named)
        )
        yield cluster
