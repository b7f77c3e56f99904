"""`stand_in_scheduler.py FOLDER COMMAND ...` answers as that command of PBS or LSF.

PBS follows OpenPBS 23.06 (src/cmds/qstat.c), and LSF follows version 10.1 with its defaults.
Files in the folder set the conditions: `down`, `full` (jobs stay queued), `no-history`, and
`N.unreachable` (the server is down just when qstat comes to that job).
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

queue, command, arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
REASON = "Job run at Mon Jan 04 at 12:00 on (node:ncpus=1) and terminated by ada@login"
RUN = 'while [ -e "$0/full" ]; do sleep 0.05; done; touch "$1.started"; bash "$1.script"'


def script_and_options():
    if command == "bsub" and arguments:  # a plain command, whose #BSUB lines are not read
        return shlex.join(arguments), []
    script = Path(arguments[0]).read_text() if arguments else sys.stdin.read()
    prefix, options = "#PBS " if command == "qsub" else "#BSUB ", []
    for line in script.splitlines():
        if line.startswith(prefix):
            options.append(" ".join(shlex.split(line.removeprefix(prefix))))
        elif line.strip() and not line.startswith("#"):  # the first command ends the directives
            break
    return script, options


def submit():
    number = len(list(queue.glob("*.script"))) + 1
    script, options = script_and_options()
    if not script.strip():
        sys.exit("No command is specified. Job not submitted.")
    job = queue / str(number)
    job.with_suffix(".script").write_text(script)
    job.with_suffix(".options").write_text(json.dumps(options))
    job.with_suffix(".env").write_text(json.dumps(dict(os.environ) if "-V" in options else {}))
    (queue / "nodes").write_text("localhost\n")
    env = {"PBS_JOBID": f"{number}.server", "LSB_JOBID": str(number), "LSB_HOSTS": "localhost"}
    env["PBS_NODEFILE"] = str(queue / "nodes")
    process = subprocess.Popen(
        ["sh", "-c", f'{RUN}; touch "$1.ended"', queue, job],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    job.with_suffix(".pid").write_text(str(process.pid))
    print(f"{number}.server" if command == "qsub" else f"Job <{number}> is submitted to queue <a>.")


def has(name, mark):
    return (queue / name).with_suffix(f".{mark}").exists()


def cancel():
    job = queue / arguments[0]
    job.with_suffix(".cancelled").touch()
    os.killpg(int(job.with_suffix(".pid").read_text()), signal.SIGTERM)


def pbs_job(name):
    variables = json.loads((queue / name).with_suffix(".env").read_text())
    job = {"job_state": "R" if has(name, "started") else "Q", "Variable_List": variables}
    if has(name, "cancelled"):
        return job | {"job_state": "F", "comment": REASON, "Exit_status": 271}
    return job | {"job_state": "F", "Exit_status": 0} if has(name, "ended") else job


def pbs_text(name, job):
    """A long value goes on after a newline and a tab."""
    yield f"Job Id: {name}"
    for key, value in job.items():
        if isinstance(value, dict):
            value = ",".join(f"{variable}={text}" for variable, text in value.items())
        yield re.sub(r"(.{79})(?=.)", "\\1\n\t", f"    {key} = {value}")
    yield ""


def pbs_json(jobs):
    """Whatever looks like a number is left without quotes, though JSON may not allow it."""
    text = json.dumps({"pbs_version": "23.06.06"} | ({"Jobs": jobs} if jobs else {}))
    return re.sub(r': "(-?(?:\d+\.?\d*|\.\d+))"', r": \1", text)


def qstat(names):
    has_history, jobs, code = not (queue / "no-history").exists(), {}, 0
    for name in names:
        job = pbs_job(name) if has(name, "pid") else None
        has_ended = job and job["job_state"] == "F"
        if has(name, "unreachable"):
            code, complaint = 255, "cannot connect to server server (errno=111)"
        elif "-x" in arguments and not has_history:
            code, complaint = 0, f"PBS is not configured to maintain job history {name}"
        elif not job or (has_ended and not has_history):
            code, complaint = 153, f"Unknown Job Id {name}.example.org"
        elif has_ended and "-x" not in arguments:
            hint = "use -x or -H to obtain historical job information"
            code, complaint = 35, f"{name} Job has finished, {hint}"
        else:
            jobs[name] = job
            continue
        print(f"qstat: {complaint}", file=sys.stderr)
    lines = (line for name, job in jobs.items() for line in pbs_text(name, job))
    print(pbs_json(jobs) if "json" in arguments else "\n".join(lines))
    return code


def lsf_job(name):
    if has(name, "cancelled"):
        return {"JOBID": name, "STAT": "EXIT", "EXIT_REASON": REASON}
    state = "DONE" if has(name, "ended") else "RUN" if has(name, "started") else "PEND"
    return {"JOBID": name, "STAT": state}


def status():
    names = [name for name in arguments if name[0].isdigit()]
    with (queue / "queries").open("a") as log:
        print(*arguments, file=log)
    if command == "qstat":
        return qstat(names)
    print(json.dumps({"RECORDS": [lsf_job(name) for name in names]}))


queue.mkdir(exist_ok=True)
if (queue / "down").exists():
    sys.exit("Cannot connect to the server")
actions = {"qsub": submit, "bsub": submit, "qdel": cancel, "bkill": cancel}
sys.exit(actions.get(command, status)())
