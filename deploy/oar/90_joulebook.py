# An admission rule for OAR 3. It says how the user's energy budget stands, holds a job whose budget is exhausted until
# joulebook lets it in, and can send a job of low priority to another queue. It refuses no job, and does nothing on the
# word of a file that is missing, damaged or stale. Copy it to /etc/oar/admission_rules.d. See docs/managers.md.
#
# OAR runs the rules with the job's parameters as their local variables, which a function cannot see.


def joulebook_rule(job):
    import contextlib
    import json
    import re
    import time
    from datetime import datetime
    from pathlib import Path

    # budget_file and priority_file under [feedback]. The user oar must be able to read them where oarsub runs.
    budget_file = "/var/lib/joulebook-oar/budgets"
    priority_file = "/var/lib/joulebook-oar/priority.json"
    # A queue below default, for jobs whose factor is under low_factor or whose budget deprioritises them.
    low_queue = ""
    low_factor = 0.25
    max_age_s = 900

    def text_of(path):
        return Path(path).read_text("utf-8") if Path(path).is_file() else ""

    def notice(text, user, account):
        found = re.search(re.escape(f"\n{user}\t{account}\t") + r"([^\n]+)\n", text)
        return found and found[1]

    user, account = job["user"], job["project"] or "default"
    is_held = is_low = False

    with contextlib.suppress(Exception):
        text = text_of(budget_file)
        if time.time() <= int(re.match(r"joulebook-budgets 1 (\d+)\n", text)[1]):
            lines = [notice(text, "*", account), notice(text, user, account) or notice(text, user, "*")]
            for line in filter(None, lines):
                is_held |= line.endswith(" New jobs stay pending.")
                is_low |= line.endswith(" Jobs get the lowest priority.")
                print(f"[ENERGY] {line}")

    if low_queue:
        with contextlib.suppress(Exception):
            feed = json.loads(text_of(priority_file))
            computed_s = datetime.fromisoformat(feed["computed"][:19] + "+00:00").timestamp()
            if not feed["stale"] and abs(time.time() - computed_s) <= max_age_s:
                # It lists the jobs that wait, and a user's jobs in one project share a factor.
                own = [one for one in feed["jobs"] if (one["user"], one["account"]) == (user, account)]
                is_low |= any(one["factor"] < low_factor for one in own)

    # A reservation cannot wait. The owner's own --hold is not for joulebook to release.
    if is_held and not job["reservation_date"] and not job["hold"]:
        job["hold"] = True
        job["types"] = [*job["types"], "joulebook=held"]
        job["initial_request"] = f"{job['initial_request']} -t joulebook=held"  # oarstat -J lists no types.
    if is_low and low_queue and job["queue"] == "default" and not job["reservation_date"]:
        job["queue"] = low_queue
        print(f"[ENERGY] Your recent use of energy puts this job in the queue {low_queue}.")


joulebook_rule(locals())
del joulebook_rule
