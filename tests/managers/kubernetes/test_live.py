"""Against a real API server, with the rights that deploy/kubernetes gives the watcher."""

import base64
import json
import shlex
import ssl
import subprocess
import time

import pytest

from joulebook.cli.main import build_parser
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import Move
from joulebook.core.settings import settings_from
from joulebook.managers.kubernetes import manager as kubernetes_manager
from joulebook.managers.lookup import local_manager
from tests.support import manual, needs
from tests.support.job_trees import Tree
from tests.support.kubernetes import GATE, MANIFESTS, ended_status, kubernetes_lab, pod, stamp
from tests.support.simulated_node import every, power, sampled
from tests.support.waiting import wait_for
from tests.support.watcher import JOULEBOOK, Watcher

HARDWARE = "[[hardware]]\ncores = 8\nidle_watts = 80\nmax_watts = 880\ngpus = 0\n"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with kubernetes_lab(tmp_path_factory.mktemp("kube")) as cluster:
        yield cluster


@pytest.fixture
def cluster(lab):
    yield lab
    lab.kubectl("delete", "pods", "--all", "-A", "--force", "--wait=false")


@pytest.fixture
def may_lift(cluster):
    """With gate.yaml, which a site that only advises leaves out."""
    cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "gate.yaml")
    wait_for(lambda: may_patch(cluster))
    yield
    cluster.kubectl("delete", "clusterrolebinding", "joulebook-gate")


def may_patch(cluster):
    asked = cluster.kubectl("auth", "can-i", "patch", "pods", "-A", token=cluster.token_file.read_text(), check=False)
    return {"yes": True, "no": False}[asked.stdout.strip()]


@pytest.fixture
def manager(cluster):
    return local_manager(settings_from({"manager": cluster.manager}))


@pytest.fixture
def site(cluster, joulebook, tmp_path):
    """Runs a command with the cluster's settings and a database."""

    def run(*words, more=""):
        (tmp_path / "site.toml").write_text(cluster.settings + HARDWARE + more)
        done = joulebook(*words, "--config", tmp_path / "site.toml", "--db", tmp_path / "site.db")
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def an_hour_of_work(cluster):
    now_s = int(time.time())
    cluster.create(pod("done", nodeName="n1"))
    cluster.set_status("done", ended_status(now_s - 4000, now_s - 400))


def test_report_lists_pods_live_and_saved_alike(cluster, joulebook, tmp_path):
    an_hour_of_work(cluster)
    cluster.create(pod("next", "biology", user="bob", gates=[GATE]))
    (tmp_path / "site.toml").write_text(cluster.settings + HARDWARE)
    report = ["report", "--config", tmp_path / "site.toml", "--format", "json"]
    saved = cluster.kubectl("get", "pods", "-A", "-o", "json").stdout
    for done in (joulebook(*report), joulebook(*report, "-", input=saved)):
        jobs = json.loads(done.stdout)["jobs"]
        assert {
            job["id"]: (job["user"], job["account"], job["state"], job["cpus"], job["elapsed_s"]) for job in jobs
        } == {
            "done.physics": ("alice", "physics", "COMPLETED", 2, 3600),
            "next.biology": ("bob", "biology", "PENDING", 2, 0),
        }


def test_the_feed_reads_every_page_and_sees_a_pod_that_came_and_went(cluster, manager, monkeypatch):
    monkeypatch.setattr(kubernetes_manager, "PAGE_ITEMS", 2)
    cluster.create(*(pod(f"task-{number}") for number in range(5)))
    feed = manager.feed()
    assert len(feed.queue()) == 5
    cluster.create(pod("brief", nodeName="n1"))
    cluster.set_status("brief", {"phase": "Running", "startTime": stamp(time.time())})
    cluster.kubectl("delete", "pod", "brief", "-n", "physics", "--force")
    (brief,) = wait_for(lambda: feed.queue() and feed.ended(0, time.time() + 1))
    assert (brief.id, brief.state, brief.node_list, len(feed.queue())) == ("brief.physics", "CANCELLED", "n1", 5)
    assert [(node.name, node.cores, node.memory_bytes, node.gpus) for node in feed.nodes()] == [("n1", 8, 2**34, 2)]
    assert {("physics", None), ("physics", "alice")} <= {(one.account, one.user) for one in feed.accounts()}


def test_the_feed_lists_anew_when_the_server_has_forgotten_its_place(cluster, manager):
    feed = manager.feed()
    feed.queue()
    cluster.create(pod("late"))
    feed._version = "1"
    assert [job.id for job in feed.queue()] == ["late.physics"]


def test_a_sampled_pod_is_charged_under_its_name_and_the_books_balance(cluster, joulebook, tmp_path):
    cluster.create(pod("busy", nodeName="n1"))
    cluster.set_status("busy", {"phase": "Running", "startTime": stamp(time.time())})
    tree, path = Tree(tmp_path), f"kubepods/burstable/pod{cluster.get('busy')['metadata']['uid']}"
    tree.cgroup(path, {"cpu.stat": "usage_usec 0\n"})
    with Watcher(tmp_path / "watcher", cluster.settings + HARDWARE) as watcher:
        words = ["collect", "--node=n1", "--interval=0.2", "--spool", tmp_path / "spool", *tree.flags]
        with subprocess.Popen([*JOULEBOOK, *words, *watcher.flags("collector")]) as collector:
            try:

                def cpu_times_s():
                    return {job["id"]: job["cpu_time_s"] for job in watcher.get("/api/v1/jobs").json()["jobs"]}

                wait_for(lambda: cpu_times_s() == {"busy.physics": 0}, cpu_times_s, 180)
                tree.cgroup(path, {"cpu.stat": "usage_usec 250000\n"})
                wait_for(lambda: cpu_times_s() == {"busy.physics": 0.25}, cpu_times_s, 180)
            finally:
                collector.terminate()
    books = json.loads(joulebook("audit", "--format=json", "--db", watcher.db, "--config", watcher.config).stdout)
    assert books["balanced"] and books["jobs_j"] > 0


def test_a_gate_is_lifted_when_the_budget_allows_and_other_gates_stay(cluster, may_lift, site):
    an_hour_of_work(cluster)
    cluster.create(pod("spent", gates=[GATE, "example.org/quota"]), pod("free", "biology", user="bob", gates=[GATE]))
    period = ["--since", stamp(time.time() - 86_400), "--until", stamp(time.time() + 86_400)]
    site("budget", "set", "physics", "--kwh", "0.001", *period)
    site("feedback")
    assert cluster.gates("free", "biology") == [GATE]
    site("feedback", "--apply")
    assert (cluster.gates("spent"), cluster.gates("free", "biology")) == ([GATE, "example.org/quota"], [])
    site("budget", "set", "physics", "--kwh", "100", *period)
    site("feedback", "--apply")
    assert cluster.gates("spent") == ["example.org/quota"]


def test_a_gate_is_lifted_when_the_power_allows(cluster, may_lift, site):
    cluster.create(pod("running", nodeName="n1"), pod("waiting", gates=[GATE]))
    cluster.set_status("running", {"phase": "Running", "startTime": stamp(time.time())})
    site("budget", "set", "biology", "--kwh", "1", "--since", "2020-01-01", "--until", "2020-02-01")
    site("feedback", "--apply", more="[power]\ncap_watts = 300\n")
    assert cluster.gates("waiting") == [GATE]
    site("feedback", "--apply", more="[power]\ncap_watts = 5000\n")
    assert cluster.gates("waiting") == []


def test_a_green_pod_keeps_its_gate_until_the_grid_is_cleaner(cluster, may_lift, site, tmp_path):
    green, plain = (pod(name, gates=[GATE], activeDeadlineSeconds=3600) for name in ("green", "plain"))
    green["metadata"]["annotations"] = {"joulebook/comment": "green:12h"}
    cluster.create(green, plain)
    hour_s = int(time.time()) // 3600 * 3600
    rows = (f"{stamp(hour_s + hour * 3600)},{500 if hour < 5 else 50}\n" for hour in range(-2, 24))
    (tmp_path / "grid.csv").write_text("time,intensity\n" + "".join(rows))
    more = '[carbon]\nfile = "grid.csv"\n'
    site("budget", "set", "biology", "--kwh", "1", "--since", "2020-01-01", "--until", "2020-02-01")
    site("feedback", "--apply", more=more)
    assert (cluster.gates("green"), cluster.gates("plain")) == ([GATE], [])
    assert "SchedulingGated. It is delayed by its green" in " ".join(site("why", "green.physics", more=more).split())
    cluster.kubectl("annotate", "pod", "green", "-n", "physics", "joulebook/comment-")
    site("feedback", "--apply", more=more)
    assert cluster.gates("green") == []


def test_a_pod_that_is_deleted_gracefully_is_cancelled(cluster, manager):
    cluster.create(pod("told", nodeName="n1"))
    start_s = int(time.time()) - 60
    cluster.set_status("told", {"phase": "Running", "startTime": stamp(start_s)})
    feed = manager.feed()
    feed.queue()
    # The steps of a kubelet: it ends the containers, says so, and then deletes the pod for good.
    cluster.kubectl("delete", "pod", "told", "-n", "physics", "--wait=false")
    end_s = int(time.time())
    cluster.set_status("told", ended_status(start_s, end_s, 143))
    wait_for(lambda: time.time() > end_s + 1)
    cluster.kubectl("delete", "pod", "told", "-n", "physics", "--force")
    cluster.create(pod("after"))
    wait_for(lambda: [job.name for job in feed.queue()] == ["after"])
    assert [job.state for job in feed.ended(0, time.time() + 1)] == ["CANCELLED"]


def test_a_later_pod_of_the_same_name_is_not_let_in(cluster, may_lift, manager):
    cluster.create(pod("twice", gates=[GATE]))
    gates = manager.levers().lever("gate")
    ((target, position),) = gates.read(()).items()
    cluster.kubectl("delete", "pod", "twice", "-n", "physics")
    cluster.create(pod("twice", gates=[GATE]))
    assert "uid" in gates.write([Move(target, position, None, "a test")]).lower()
    assert cluster.gates("twice") == [GATE]


def test_a_token_without_the_rights_is_told_which_are_needed(cluster, tmp_path):
    (tmp_path / "token").write_text("alice")
    manager = local_manager(settings_from({"manager": cluster.manager | {"rest_token_file": str(tmp_path / "token")}}))
    with pytest.raises(JoulebookError, match=r"answered 403: pods is forbidden.*watcher\.yaml"):
        manager.feed().queue()


def test_in_a_pod_the_service_account_is_used(cluster, tmp_path, monkeypatch):
    (tmp_path / "token").symlink_to(cluster.token_file)
    (tmp_path / "ca.crt").symlink_to(cluster.ca_file)
    monkeypatch.setattr(kubernetes_manager, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.url.rpartition(":")[2])
    assert [node.name for node in local_manager(settings_from({"manager": {"kind": "kubernetes"}})).nodes()] == ["n1"]


def test_the_manifests_are_accepted_and_their_commands_parse(cluster):
    cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "collector.yaml")
    workloads = json.loads(cluster.kubectl("get", "daemonset,deployment", "-n", "joulebook", "-o", "json").stdout)
    commands = [one["spec"]["template"]["spec"]["containers"][0]["args"] for one in workloads["items"]]
    assert [words[0] for words in commands] == ["collect", "serve"]
    for words in commands:
        build_parser(words[:1]).parse_args(words)


def test_the_policy_makes_users_keep_the_gate_and_lets_the_watcher_lift_it(cluster, may_lift, manager):
    cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": {"joulebook/gated": "true"}}}
    )
    cluster.kubectl("create", "role", "pods", "-n", "strict", "--resource=pods", "--verb=create,get,patch")
    cluster.kubectl("create", "rolebinding", "pods", "-n", "strict", "--role=pods", "--user=alice")
    as_alice = {"token": "alice", "check": False}
    trial = ["create", "-f", "-", "--dry-run=server"]
    refusal = "needs schedulingGates"
    wait_for(lambda: refusal in cluster.kubectl(*trial, input=json.dumps(pod("bare", "strict")), **as_alice).stderr)
    cluster.create(pod("good", "strict", gates=[GATE]), token="alice")
    lift = ["patch", "pod", "good", "-n", "strict", "--type=merge", "-p", '{"spec": {"schedulingGates": null}}']
    assert refusal in cluster.kubectl(*lift, **as_alice).stderr
    gates = manager.levers().lever("gate")
    assert gates.write([Move(target, position, None, "a test") for target, position in gates.read(()).items()]) is None
    cluster.kubectl("label", "pod", "good", "-n", "strict", "colour=red", token="alice")


def test_a_watcher_that_only_advises_may_change_no_pod(cluster, site):
    wait_for(lambda: not may_patch(cluster))
    cluster.create(pod("waiting", gates=[GATE]))
    site("budget", "set", "biology", "--kwh", "1", "--since", "2020-01-01", "--until", "2020-02-01")
    assert [change["state"] for change in json.loads(site("feedback", "--format=json"))["changes"]] == ["advised"]
    assert cluster.gates("waiting") == [GATE]


def test_a_watcher_that_lifts_gates_may_change_nothing_else(cluster, may_lift):
    cluster.create(pod("kept", gates=[GATE, "example.org/quota"]))
    client = kubernetes_manager.Client(settings_from({"manager": cluster.manager}))

    def refusal(change):
        try:
            client.patch("namespaces/physics/pods/kept?dryRun=All", change)
        except JoulebookError as error:
            return str(error)
        return ""

    changes = [
        {"spec": {"containers": [{"name": "main", "image": "another"}]}},
        {"spec": {"activeDeadlineSeconds": 1}},
        {"spec": {"schedulingGates": None}},
        {"metadata": {"labels": None}},
    ]
    wait_for(lambda: refusal(changes[0]))
    for change in changes:
        assert "only lift its own gate" in refusal(change)
    assert refusal({"spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}}) == ""


def test_the_policy_lets_no_one_write_anothers_name_in_the_user_label(cluster):
    cluster.kubectl(
        "create", "role", "work", "-n", "biology", "--resource=pods,jobs,cronjobs", "--verb=create,get,patch"
    )
    cluster.kubectl("create", "rolebinding", "work", "-n", "biology", "--role=work", "--user=alice")
    cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "user-label.yaml")

    def refusal(*words, **options):
        return cluster.kubectl(
            *words, "-n", "biology", "--dry-run=server", token="alice", check=False, **options
        ).stderr

    def refusals(user):
        one = pod("new", "biology", user=user)
        job = {"spec": {"template": {"metadata": {"labels": {"user": user}}, "spec": one["spec"]}}}
        named = {"apiVersion": "batch/v1", "metadata": {"name": "new"}}
        timed = named | {"kind": "CronJob", "spec": {"schedule": "@daily", "jobTemplate": job}}
        return [
            refusal("create", "-f", "-", input=json.dumps(own)) for own in (one, named | job | {"kind": "Job"}, timed)
        ]

    wait_for(lambda: all("your own name" in said for said in refusals("bob")), lambda: refusals("bob"))
    assert refusals("alice") == [""] * 3
    assert refusal("run", "bare", "--image=example") == ""
    cluster.create(pod("hers", "biology"), pod("his", "biology", user="bob"))
    assert "your own name" in refusal("label", "pod", "hers", "user=bob", "--overwrite")
    assert "your own name" in refusal("label", "pod", "his", "user-")
    assert refusal("label", "pod", "his", "colour=red") == ""


def test_the_manifests_collectors_send_over_tls_and_each_for_its_own_node(cluster, tmp_path):
    """The manual's steps, and then the manifests' own settings. Only the addresses and the mounts are stood in for."""
    steps = [line for line in manual.shell_lines(needs.PROJECT / "docs/managers.md") if "watcher-" in line]
    for line in steps:
        words = shlex.split(line.replace("DNS:watcher.joulebook", "IP:127.0.0.1"))
        if words[0] == "kubectl":
            cluster.kubectl(*words[1:], cwd=tmp_path)
        else:
            subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "collector.yaml")

    def stored(*names):
        return json.loads(cluster.kubectl("get", *names, "-n", "joulebook", "-o", "json").stdout)

    settings = stored("configmap", "joulebook")["data"]["config.toml"]
    assert 'url = "https://watcher.joulebook:9741"' in settings
    collector, server = (stored(name)["spec"]["template"]["spec"] for name in ("daemonset/collector", "deploy/watcher"))
    assert not any("secret" in volume for volume in collector["volumes"])
    volumes = {volume["name"]: volume for volume in server["volumes"] + collector["volumes"]}
    for mount in server["containers"][0]["volumeMounts"]:
        volume = volumes[mount["name"]]
        if mount["name"] in ("cert", "key"):
            source = (
                ("secret", volume["secret"]["secretName"])
                if "secret" in volume
                else ("configmap", volume["configMap"]["name"])
            )
            (folder := tmp_path / f"mounted-{mount['name']}").mkdir()
            for name, text in stored(*source)["data"].items():
                (folder / name).write_bytes(base64.b64decode(text) if "secret" in volume else text.encode())
            settings = settings.replace(f'"{mount["mountPath"]}/', f'"{folder}/')
    audience = volumes["token"]["projected"]["sources"][0]["serviceAccountToken"]["audience"]

    def token(name, node, account=collector["serviceAccountName"], audience=audience):
        cluster.create(pod(name, "joulebook", nodeName=node, serviceAccountName=account))
        bound = [f"--audience={audience}", "--bound-object-kind=Pod", f"--bound-object-name={name}"]
        return cluster.kubectl("create", "token", account, "-n", "joulebook", *bound).stdout

    own = token("own", "n1")
    others = [
        token("next", "n2"),
        token("foreign", "n1", account="watcher"),
        token("aimed", "n1", audience="other"),
        "x",
    ]
    (block,) = sampled(every(10, 20), [power("node", 200)], [])
    settings = settings.replace('[manager]\nkind = "kubernetes"\n', cluster.settings)
    trust = ssl.create_default_context(cafile=tmp_path / "mounted-cert/tls.crt")
    with Watcher(tmp_path / "watcher", settings, verify=trust) as watcher:
        assert watcher.url.startswith("https://")
        assert [watcher.post(block, one).status_code for one in (own, *others)] == [200, 403, 401, 401, 401]
        assert watcher.get("/api/v1/jobs", own).status_code == 403
        (tmp_path / "token").write_text(own)
        words = ["collect", "--node=n1", "--interval=0.2", "--duration=0.5", "--spool", tmp_path / "spool"]
        words += ["--config", watcher.config, "--watcher", watcher.url, "--token-file", tmp_path / "token"]
        subprocess.run([*JOULEBOOK, *words, *Tree(tmp_path).flags], check=True)
        assert "joulebook_watcher_batches_total 2.0" in watcher.get("/metrics").text
