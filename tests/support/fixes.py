"""Accounting for the tests of `joulebook fix`, and a script's way through it."""

from joulebook.cli.main import main
from tests.support.slurm_dumps import dump


def runs(cpus=16, mem="64G", *, nodes=1, gpus=0, busy=1.0, peak="3G", steps=(), count=3, first=1, **fields):
    """Rows for runs of job.sh that last an hour of their four, with `busy` cores and this peak in the script itself.

    Each of `steps` lasts as long, and is (tasks, CPUs, busy cores, peak of all its tasks).
    """
    rows = []
    for number in range(first, first + count):
        day = f"2026-03-{number:02}T"
        span = {"Start": f"{day}10:00:00", "End": f"{day}11:00:00", "Elapsed": "01:00:00", "State": "COMPLETED"}
        span |= {name: fields[name] for name in span.keys() & fields.keys()}
        hosts, cards = f"n[1-{nodes}]" if nodes > 1 else "n1", f",gres/gpu={gpus}" * bool(gpus)
        rows.append(
            {
                "JobID": number,
                "JobName": "job.sh",
                "User": "alice",
                "SubmitLine": "sbatch job.sh",
                **span,
                "Submit": f"{day}09:00:00",
                "Timelimit": "04:00:00",
                "NodeList": hosts,
                "ReqCPUS": cpus,
                "AllocTRES": f"cpu={cpus},mem={mem},node={nodes}{cards}",
                **fields,
            }
        )
        for at, (tasks, held, cores, together) in enumerate([(1, cpus // nodes, busy, peak), *steps]):
            own_nodes = nodes if tasks >= nodes and at else 1
            rows.append(
                {
                    "JobID": f"{number}.{at - 1 if at else 'batch'}",
                    "JobName": "step",
                    **span,
                    "NTasks": tasks,
                    "NodeList": hosts if own_nodes > 1 else "n1",
                    "AllocTRES": f"cpu={held},node={own_nodes}",
                    "TotalCPU": f"{int(cores * 60)}:00",
                    "TRESUsageInTot": f"mem={together}",
                    "MaxRSS": f"{int(together[:-1]) * (1024 if together[-1] == 'G' else 1) // tasks}M",
                }
            )
    return rows


def script_text(header, body="./solve"):
    """`header` has a semicolon between its lines."""
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in header.split(";") if line) + body + "\n"


def fixed(folder, text, rows, *flags):
    """The exit status of `fix --write`, and the script after it."""
    script, listing = folder / "job.sh", folder / "jobs.txt"
    script.write_bytes(text.encode() if isinstance(text, str) else text)
    listing.write_text(dump(*rows))
    status = main(["fix", str(script), str(listing), "--write", *flags])
    return status, script.read_text() if isinstance(text, str) else script.read_bytes()
