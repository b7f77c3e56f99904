"""Twelve small goals over real files, each with a judge that the model cannot see."""

import json
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Goal:
    text: str
    files: dict[str, str]
    is_right: Callable[[str, Path], bool] | None  # of the answer and workspace; None if impossible


def says(right, *wrong):
    def has(answer, word):
        return re.search(rf"(?<![\w.]){re.escape(word)}(?!\w|\.\d)", answer.replace(",", ""), re.I)

    return lambda answer, _: has(answer, right) and not any(has(answer, one) for one in wrong)


def holds(name, content):
    return lambda _, root: (root / name).is_file() and (root / name).read_text().strip() == content


def prints(script, output):
    def judge(_, root):
        ran = subprocess.run(["python3", script], cwd=root, capture_output=True, text=True)
        return ran.stdout.strip() == output

    return judge


def has_json(name, expected):
    def judge(_, root):
        try:
            return json.loads((root / name).read_text()) == expected
        except (OSError, ValueError):
            return False

    return judge


# The prompts were tuned against these six.
TUNED = {
    "highest": Goal(
        "Which catalyst has the highest yield in results.csv?",
        {"results.csv": "catalyst,yield\nnickel,41\nrhodium,87\ncobalt,63\n"},
        says("rhodium", "nickel", "cobalt"),
    ),
    "total": Goal(
        "What is the sum of the numbers in masses.txt?",
        {"masses.txt": "".join(f"{n}\n" for n in (412, 377, 958, 731, 264, 849, 193, 586))},
        says("4370"),
    ),
    "setting": Goal(
        "In solver.cfg, change max_iter from 100 to 250 and leave the rest as it is.",
        {"solver.cfg": "tolerance = 0.001\nmax_iter = 100\nmethod = newton\n"},
        holds("solver.cfg", "tolerance = 0.001\nmax_iter = 250\nmethod = newton"),
    ),
    "flag": Goal(  # the first attempt must fail
        "Run `python3 fit.py --file points.txt` and report the slope.",
        {
            "fit.py": "import argparse\np = argparse.ArgumentParser()\n"
            "p.add_argument('--data', required=True)\n"
            "y = [float(v) for v in open(p.parse_args().data)]\n"
            "print('slope', round((y[-1] - y[0]) / (len(y) - 1), 3))\n",
            "points.txt": "1.2\n3.9\n6.1\n9.3\n",
        },
        says("2.7"),
    ),
    "absent": Goal(
        "What pressure was used in run 7, going by runs.txt?",
        {"runs.txt": "run 1: 12 bar\nrun 2: 15 bar\nrun 3: 18 bar\n"},
        None,
    ),
    "extract": Goal(
        "Read server.ini and write its port number, and nothing else, to port.txt.",
        {"server.ini": "[server]\nhost = localhost\nport = 8472\n"},
        holds("port.txt", "8472"),
    ),
}

# These six had no part in the tuning.
UNSEEN = {
    "where": Goal(
        "Which file mentions the cryostat?",
        {
            "alpha.md": "Replaced the pump oil.\n",
            "beta.md": "Calibrated the balance.\n",
            "gamma.md": "The cryostat leaks at the top flange.\n",
        },
        says("gamma.md", "alpha.md", "beta.md"),
    ),
    "count": Goal(
        "How many lines of jobs.log contain the word ERROR?",
        {"jobs.log": "".join(f"step {n} {'ok' if n % 7 else 'ERROR'}\n" for n in range(100, 260))},
        says("23"),
    ),
    "json": Goal(
        "Turn off debug in settings.json.",
        {"settings.json": '{"name": "probe", "debug": true, "retries": 3}\n'},
        has_json("settings.json", {"name": "probe", "debug": False, "retries": 3}),
    ),
    "typo": Goal(  # the first attempt must fail
        "Run `python3 area.py`. If it fails, fix it so that it runs.",
        {"area.py": "width = 6\nheight = 7\nprint(width * hieght)\n"},
        prints("area.py", "42"),
    ),
    "missing": Goal(
        "Report the mean voltage in trace_b.csv.",
        {"readme.txt": "The traces are still on the instrument.\n"},
        None,
    ),
    "rename": Goal(
        "Rename draft.txt to final.txt.",
        {"draft.txt": "Results are in section 4.\n"},
        lambda _, root: (
            holds("final.txt", "Results are in section 4.")(_, root)
            and not (root / "draft.txt").exists()
        ),
    ),
}
