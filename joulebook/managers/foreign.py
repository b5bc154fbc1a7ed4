"""Knows the logs and tables of workload managers that have no adapter, so that a refusal can name them."""

import re
from collections.abc import Iterable

from joulebook.core.errors import InputError
from joulebook.io.tables import MAX_TITLE_LINES, header_key

# What one of the first lines begins with.
_LINES = {
    "an accounting log of PBS or Torque": r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d;[A-Za-z];[^;]*;",
    "the output of PBS's qstat": r'Job Id: \d|"pbs_version":|Job (?i:id)\s.*(?:Time Use\s+S\s+Queue|SessID\s+NDS)',
    "LSF's lsb.acct or lsb.events": r'"JOB_[A-Z_0-9]+" "\d[\d.]*" \d',
    "the output of LSF's bjobs, bhist or bacct": (
        r'Job <\d[^>]*>, (?:Job Name|User) <|\{?"COMMAND":"bjobs"|JOBID\s+USER\s+(?:STAT\s|JOB_NAME\s+PEND)'
    ),
    "Grid Engine's accounting file": (
        r'[^:\s]+:[^:\s]+:[^:]*:[^:]*:[^:]*:\d+:[^:]*:-?\d+(?::\d+){3}:|\{"job_number":\d+,"task_number"'
    ),
    "the output of Grid Engine's qacct or qstat": r"qname {2,}\S+\s*$|job-ID\s+prior\s|job_number:\s+\d|<job_info[ >]",
    "an event log of HTCondor": r"0\d\d \(\d+\.\d+\.\d+\) \d",
    "the output of HTCondor's condor_q or condor_history": (
        r"ID\s+OWNER\s+SUBMITTED\s|OWNER\s+BATCH_NAME\s|-- Schedd: |(?:ClusterId|GlobalJobId) = "
    ),
}
# Titles, as header_key() gives them, that sacct never writes.
_TITLES = {
    "LSF": r"stat|fromhost",
    "Grid Engine": r"qname|ruwallclock|grantedpe|jataskid",
    "HTCondor": r"remotewallclocktime|globaljobid",
    "PBS": r"resourcesused\w+|resourcelist\w+|execvnode|sessid",
    "PBS or LSF": r"exechost",
}
# A sheet with one of these is sacct's, whatever its owner has added to it.
_SLURM_TITLES = frozenset({"partition", "alloccpus", "alloctres", "jobidraw", "elapsedraw", "totalcpu", "cputimeraw"})
_ADVICE = (
    "joulebook cannot read it. For an estimate, make a table with the columns JobID,User,Start,End,NCPUS,TotalCPU, "
    "where TotalCPU is the CPU time that the job used."
)


def refuse_foreign_lines(name: str, start: str) -> None:
    """For the start of a file in which no listing was found."""
    lines = [line[:1000].strip() for line in start.splitlines()[:MAX_TITLE_LINES]]
    for form, pattern in _LINES.items():
        if any(map(re.compile(pattern).match, lines)):
            raise InputError(f"{name} looks like {form}. {_ADVICE}")
    for line in filter(None, lines[:5]):
        if len(titles := re.split(r"[,;|\s]+", line)) > 2:
            refuse_foreign_titles(name, map(header_key, titles))


def refuse_foreign_titles(name: str, keys: Iterable[str]) -> None:
    """Other managers share some titles with sacct, and mean other things by them: PBS's CPU time is what was used."""
    titles = set(keys)
    if titles & _SLURM_TITLES:
        return
    found = (manager for manager, pattern in _TITLES.items() if any(re.fullmatch(pattern, one) for one in titles))
    if manager := next(found, "PBS" if {"queue", "walltime"} <= titles and "elapsed" not in titles else None):
        raise InputError(f"{name} looks like a table of {manager}, and not of Slurm's sacct. {_ADVICE}")
