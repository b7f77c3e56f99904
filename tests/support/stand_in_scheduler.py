"""`stand_in_scheduler.py FOLDER COMMAND ...` answers as that command of PBS or LSF."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

queue, command, arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
REASON = "ended by its owner"


def submit():
    number = len(list(queue.glob("*.script"))) + 1
    script = queue / f"{number}.script"
    script.write_bytes(Path(arguments[0]).read_bytes())
    (queue / "nodes").write_text("localhost\n")
    env = {"PBS_JOBID": f"{number}.server", "LSB_JOBID": str(number), "LSB_HOSTS": "localhost"}
    env["PBS_NODEFILE"] = str(queue / "nodes")
    job = subprocess.Popen(
        ["sh", "-c", 'bash "$0"; touch "$1"', script, script.with_suffix(".ended")],
        env=os.environ | env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    script.with_suffix(".pid").write_text(str(job.pid))
    return f"{number}.server" if command == "qsub" else f"Job <{number}> is submitted to queue <a>."


def has(name, mark):
    return (queue / name).with_suffix(f".{mark}").exists()


def cancel():
    job = queue / arguments[0]
    job.with_suffix(".cancelled").touch()
    os.killpg(int(job.with_suffix(".pid").read_text()), signal.SIGTERM)
    return ""


def pbs_status(name):
    if has(name, "cancelled"):
        return {"job_state": "F", "Exit_status": 271, "comment": REASON}
    return {"job_state": "F", "Exit_status": 0} if has(name, "ended") else {"job_state": "R"}


def lsf_status(name):
    if has(name, "cancelled"):
        return {"JOBID": name, "STAT": "EXIT", "EXIT_REASON": REASON}
    return {"JOBID": name, "STAT": "DONE" if has(name, "ended") else "RUN"}


def status():
    names = [name for name in arguments if name[0].isdigit()]
    if command == "qstat":
        return json.dumps({"Jobs": {name: pbs_status(name) for name in names}})
    return json.dumps({"RECORDS": [lsf_status(name) for name in names]})


queue.mkdir(exist_ok=True)
if (queue / "down").exists():
    sys.exit("Cannot connect to the server")
actions = {"qsub": submit, "bsub": submit, "qdel": cancel, "bkill": cancel}
print(actions.get(command, status)())
