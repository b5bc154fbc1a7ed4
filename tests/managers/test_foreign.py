import pytest

from joulebook.cli.main import main

QSTAT_A = """
server:
                                                            Req'd  Req'd   Elap
Job ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time
--------------- -------- -------- ---------- ------ --- --- ------ ----- - -----
81.server       ana      workq    relax        4411   1  16    8gb 02:00 R 01:10
"""
FOREIGN = [
    ("PBS", "JobID,User,Queue,Start,End,NCPUS,CPUTime,Walltime\n81,ana,q,2026-03-02,2026-03-03,16,04:00:00,24:00:00\n"),
    ("PBS", "03/02/2026 12:00:00;E;81.server;user=ana queue=workq resources_used.walltime=02:00:00\n"),
    ("PBS", QSTAT_A),
    (
        "PBS",
        "Job id Name User Time Use S Queue\n------ ---- ---- -------- - -----\n81.srv a    ana  04:00:00 R q\n",
    ),
    ("PBS", "Job Id: 81.server\n    Job_Name = relax\n"),
    (
        "PBS",
        '{\n  "timestamp":1772445600,\n  "pbs_version":"20.0.1",\n  "Jobs":{"81.server":{"Job_Name":"relax"}}\n}\n',
    ),
    (
        "LSF",
        "JOBID USER STAT QUEUE FROM_HOST EXEC_HOST JOB_NAME SUBMIT_TIME\n81 ana DONE q login 16*n01 a Mar 2 10:00\n",
    ),
    ("LSF", "JOBID|USER|STAT|START_TIME|RUN_TIME\n81|ana|DONE|2026-03-02T10:00:00|7200\n"),
    ("LSF", '"JOB_FINISH" "10.1" 1772452800 81 1001 33554434 16 1772445600 0 0 1772445600 "ana" "normal"\n'),
    ("LSF", "\nJob <81>, Job Name <relax>, User <ana>, Project <default>, Status <DONE>\n"),
    ("Grid Engine", "# Version: 8.1.9\nall.q:n01:users:ana:relax:81:sge:0:1772445000:1772445600:1772452800:0:0:7200\n"),
    ("LSF", '{"COMMAND":"bjobs","JOBS":0,"RECORDS":[]}'),
    ("Grid Engine", '{"job_number":81,"task_number":0,"start_time":1772445600000000}\n'),
    ("Grid Engine", "<?xml version='1.0'?>\n<job_info  xmlns:xsd=\"qstat.xsd\">\n"),
    ("Grid Engine", "=" * 62 + "\nqname        all.q\nhostname     n01\n"),
    ("Grid Engine", "job-ID  prior   name  user  state submit/start at  queue  slots\n----\n 81 0.5 relax ana r\n"),
    ("HTCondor", "000 (081.000.000) 2026-03-02 10:00:00 Job submitted from host: <192.0.2.1:9618>\n...\n"),
    ("HTCondor", " ID  OWNER  SUBMITTED  RUN_TIME  ST COMPLETED  CMD\n81.0 ana 3/2 10:00 0+02:00:00 C 3/2 12:00 a\n"),
    ("HTCondor", 'ClusterId = 81\nOwner = "ana"\n'),
]


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "site.toml").write_text('[manager]\nkind = "none"\n')

    def command(text, *words):
        (tmp_path / "jobs.txt").write_text(text)
        status = main([*(words or ["report"]), str(tmp_path / "jobs.txt"), "--config", str(tmp_path / "site.toml")])
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(("manager", "text"), FOREIGN, ids=range(len(FOREIGN)))
def test_another_managers_file_is_refused_by_name(run, manager, text):
    status, said = run(text)
    assert status == 1 and manager in said.partition("looks like")[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "looks like") for _, text in FOREIGN[:4]),
        ("JobID|Elapsed|NCPUS\n81|long|4\n", "no job that can be read"),
    ],
    ids=range(5),
)
def test_a_good_file_beside_it_does_not_hide_one_that_cannot_be_read(run, tmp_path, text, cause):
    (tmp_path / "good.txt").write_text("JobID|Elapsed|NCPUS\n80|01:00:00|4\n")
    status, said = run(text, "report", str(tmp_path / "good.txt"))
    assert status == 1 and cause in said.partition("jobs.txt")[2]


def test_the_table_that_the_refusal_advises_is_read(run):
    row = "81,ana,2026-03-02T10:00:00,2026-03-02T12:00:00,16,04:00:00\n"
    status, said = run("JobID,User,Start,End,NCPUS,TotalCPU\n" + row)
    assert status == 0 and "2h 00m" in said


def test_a_sheet_from_sacct_may_have_columns_of_its_owners(run):
    assert run("JobID,Queue,Walltime,Stat,Elapsed,AllocCPUS\n81,a,b,c,02:00:00,4\n")[0] == 0
    assert run("JobID,Cluster ID,Run limit,Elapsed,NCPUS\n81,a,b,02:00:00,4\n")[0] == 0


def test_a_file_without_one_readable_job_is_not_taken_for_an_empty_one(run, tmp_path):
    header = "JobID|Elapsed|NCPUS\n"
    for words in (["report"], ["import", "--db", str(tmp_path / "site.db")]):
        status, said = run(header + "81|long|4\n", *words)
        assert status == 1 and "no job that can be read. Line 2" in said
    assert not (tmp_path / "site.db").exists()
    assert run("sacct: error: Problem talking to the database\n" + header)[0] == 1
    assert run(header)[0] == 0
