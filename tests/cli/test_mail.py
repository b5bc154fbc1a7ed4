import pytest

from joulebook.core.accounts import Association
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from tests.support.mail_site import SITE_TOML, WEEK_FLAGS, job, parsed, store_jobs, usual_jobs
from tests.support.smtp import smtp_server

NAMES = {"alice": "align-reads", "bob": "solve-flow", "carol": "fit-spectra"}
TREE = [
    Association(account="physics", cluster="lab", parent="root", coordinators=("prof",)),
    Association(account="optics", cluster="lab", parent="physics"),
    Association(account="chemistry", cluster="lab", parent="root"),
]


@pytest.fixture
def mail(tmp_path, joulebook):
    with Database(tmp_path / "mail.db") as database:
        store_jobs(database, [*usual_jobs(), job(9, "../up", "stray", 1, account="other")])
        database.write(lambda connection: save_account_tree(connection, "lab", TREE))

    def run(*words, table=""):
        (tmp_path / "site.toml").write_text(SITE_TOML + table)
        return joulebook("mail", "--config", tmp_path / "site.toml", "--db", tmp_path / "mail.db", *WEEK_FLAGS, *words)

    return run


def test_the_outbox_needs_no_settings_and_changes_nothing(mail, tmp_path):
    before = (tmp_path / "mail.db").read_bytes()
    done = mail("--outbox", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "mail.db").read_bytes() == before
    written = {str(path.relative_to(tmp_path / "out")) for path in tmp_path.rglob("*.eml")}
    assert written == {"alice.eml", "bob.eml", "carol.eml", "%2E.%2Fup.eml", "digests/prof.eml"}
    for body in parsed((tmp_path / "out/alice.eml").read_bytes())[1:]:
        assert "--cpus-per-task=10" in body and "freed 960 CPU-hours" in " ".join(body.split())


@pytest.mark.slow
def test_each_mail_holds_only_what_its_reader_may_see(mail):
    with smtp_server() as server:
        table = server.toml(administrators=["ops@example.net"])
        assert "carol is unsubscribed" in mail("--unsubscribe", "--user", "carol").stdout
        first = mail(table=table)
        assert (first.returncode, first.stdout) == (1, "9 to 15 Mar 2026: 4 sent, 1 unsubscribed, 1 given up.\n")
        assert "../up@example.org is not an address" in first.stderr
        assert "4 sent before" in mail(table=table).stdout
        bodies = {one.recipients[0].partition("@")[0]: one.text + one.html for one in server.received}
        assert len(server.received) == 4
        assert mail("--again", "--user", "bob", table=table).stdout == "9 to 15 Mar 2026: 1 sent.\n"
    mentioned = {
        reader: {user for user in NAMES if user in body or NAMES[user] in body} for reader, body in bodies.items()
    }
    assert mentioned == {"alice": {"alice"}, "bob": {"bob"}, "prof": {"alice", "carol"}, "ops": set(NAMES)}


def test_sending_without_a_server_says_what_to_set(mail):
    done = mail()
    assert done.returncode == 2
    assert "smtp_host" in done.stderr and "--outbox" in done.stderr


@pytest.mark.slow
def test_memory_is_not_cut_to_one_tasks_peak_where_the_dump_does_not_count_tasks(joulebook, tmp_path):
    rows = ["JobID|User|JobName|State|Start|ElapsedRaw|NodeList|AllocTRES|TotalCPU|MaxRSS"]
    for day in (10, 11, 12):
        rest = f"COMPLETED|2026-03-{day}T08:00:00|36000|n1|cpu=32,mem=64G,node=1|40:00:00"
        rows += [f"{day}|alice|hybrid|{rest}|", f"{day}.0||solver|{rest}|4G"]
    (tmp_path / "dump.txt").write_text("\n".join(rows) + "\n")
    database = ("--db", tmp_path / "dump.db")
    joulebook("import", *database, tmp_path / "dump.txt")
    done = joulebook("mail", *database, "--since", "2026-03-09", "--until", "2026-03-16", "--outbox", tmp_path / "out")
    assert done.stderr == ""
    _, text, _ = parsed((tmp_path / "out/alice.eml").read_bytes())
    assert "Ask for 5 CPUs and 64 GB" in (words := " ".join(text.split())) and "a listing with NTasks" in words
    assert "--mem" not in text
