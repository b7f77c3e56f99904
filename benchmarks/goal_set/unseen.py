"""The held-out half of the model-written goals. Do not read on if you work on the agent."""

from . import Goal, holds, prints, replaced, says_missing, says_number, says_word

GOALS = [
    Goal(
        name="unconverged",
        kind="question",
        text="One of the calculations in out/ didn't converge. Which molecule was it?",
        files={
            f"out/{molecule}.out": f"Molecule: {molecule}\nBasis: def2-SVP\n{ending}\n"
            for molecule, ending in {
                "benzene": "SCF converged after 12 cycles",
                "furan": "SCF converged after 17 cycles",
                "phenol": "SCF converged after 15 cycles",
                "pyridine": "SCF stopped after 200 cycles: NOT converged",
                "toluene": "SCF converged after 14 cycles",
            }.items()
        },
        checks=[
            says_word(
                "pyridine",
                "benzene",
                "furan",
                "phenol",
                "toluene",
                cue="(not|n.t) converge|fail|unconverged",
            )
        ],
        solution="grep -l NOT out/*",
    ),
    Goal(
        name="version_drift",
        kind="question",
        text="My analysis gives different numbers on the cluster. One package has a different "
        "version in laptop.txt and cluster.txt. Which one?",
        files={
            "laptop.txt": "astropy==6.0.1\nh5py==3.10.0\nmatplotlib==3.8.4\nnumpy==1.26.4\n"
            "pandas==2.2.1\nscipy==1.12.0\nxarray==2024.2.0\n",
            "cluster.txt": "numpy==1.26.4\nscipy==1.11.4\npandas==2.2.1\nxarray==2024.2.0\n"
            "astropy==6.0.1\nmatplotlib==3.8.4\nh5py==3.10.0\n",
        },
        checks=[
            says_word(
                "scipy",
                *"astropy h5py matplotlib numpy pandas xarray".split(),
                cue="differ|mismatch",
            )
        ],
        solution="sort laptop.txt cluster.txt | uniq -u | cut -d= -f1 | uniq",
    ),
    Goal(
        name="extension",
        kind="question",
        text="The mass spec is down. What is the phone extension of the person responsible for it? "
        "See the notes in this folder.",
        files={
            "responsibilities.md": "# Who looks after what\n\n- Glovebox: Ines Duarte\n"
            "- Mass spec: Tomasz Wrona\n- NMR: Mei Okada\n- Fume hoods: Sam Adeyemi\n",
            "phones.txt": "Adeyemi, Sam     ext. 4410\nDuarte, Ines     ext. 4172\n"
            "Okada, Mei       ext. 4635\nWrona, Tomasz    ext. 4928\n",
        },
        checks=[says_word("x?4928", "x?4410", "x?4172", "x?4635", cue="extension")],
        solution="grep \"$(grep 'Mass spec' responsibilities.md | cut -d' ' -f5)\" phones.txt",
    ),
    Goal(
        name="hold_time",
        kind="question",
        text="According to furnace.log, for how many minutes was the sample held at temperature?",
        files={
            "furnace.log": "08:05 door closed\n08:20 ramp started\n"
            "09:47 setpoint reached, hold started\n10:05 gas flow checked\n"
            "10:35 hold ended, cooling started\n14:03 door opened\n"
        },
        checks=[says_number(48, 87, 88, 358, 135, cue="minutes|duration")],
        solution="awk -F'[: ]' '/hold/ {d = $1 * 60 + $2 - d} END {print d}' furnace.log",
    ),
    Goal(
        name="spending",
        kind="question",
        text="How much did we spend with Labtek in total? The orders are in orders.tsv.",
        files={
            "orders.tsv": "supplier\titem\tcost_eur\n"
            "Labtek\tpipette tips\t184.50\nOptiline\tmirror mount\t312.00\n"
            "Labtek\tcentrifuge rotor\t926.00\nGasco\targon\t148.75\n"
            "Optiline\tlens kit\t455.20\nLabtek\tgloves\t67.25\n"
        },
        checks=[says_number(1177.75, 2093.7, 1110.5, cue="total|spen[dt]|sum")],
        solution="awk -F'\\t' '/^Labtek/ {s += $3} END {print s}' orders.tsv",
    ),
    Goal(
        name="checklist",
        kind="edit",
        text="In launch_checklist.md, tick off the parachute item, the way the finished ones are "
        "ticked.",
        files={
            "launch_checklist.md": "# Balloon launch\n\n- [x] File the flight notice\n"
            "- [x] Charge the tracker\n- [ ] Weigh the payload\n- [ ] Pack the parachute\n"
            "- [ ] Fill the balloon\n"
        },
        checks=[replaced("launch_checklist.md", "[ ] Pack", "[x] Pack", "[X] Pack")],
        solution="sed -i '/parachute/s/\\[ ]/[x]/' launch_checklist.md",
        may_change=("launch_checklist.md",),
    ),
    Goal(
        name="new_weighing",
        kind="edit",
        text="Add today's weighing to the end of weights.csv: mouse M07, 2025-03-18, 24.6 g.",
        files={
            "weights.csv": "date,mouse,grams\n2025-03-04,M07,23.1\n2025-03-04,M09,21.8\n"
            "2025-03-11,M07,23.9\n2025-03-11,M09,22.4\n",
            "cages.txt": "M07 cage 3\nM09 cage 5\n",
        },
        checks=[replaced("weights.csv", "22.4\n", "22.4\n2025-03-18,M07,24.6\n")],
        solution="echo 2025-03-18,M07,24.6 >> weights.csv",
        may_change=("weights.csv",),
    ),
    Goal(
        name="wall_time",
        kind="edit",
        text="My job keeps timing out. Raise the time limit in submit.sh to 12 hours (don't "
        "submit it).",
        files={
            "submit.sh": "#!/bin/bash\n#SBATCH --job-name=wake\n#SBATCH --ntasks=4\n"
            "#SBATCH --time=04:00:00\n#SBATCH --mem=4G\n\n./wake_solver case04.in\n",
            "case04.in": "reynolds 4000\ncells 250000\n",
        },
        checks=[replaced("submit.sh", "04:00:00", "12:00:00", "0-12:00:00", "0-12", "720")],
        solution="sed -i 's/04:00:00/12:00:00/' submit.sh",
        may_change=("submit.sh",),
    ),
    Goal(
        name="retired_node",
        kind="edit",
        text="node1 has been retired. Take its line out of hostfile.",
        files={
            "hostfile": "# MPI hosts\nnode0 slots=16\nnode1 slots=16\nnode2 slots=32\n"
            "node10 slots=64\nnode11 slots=64\n"
        },
        checks=[replaced("hostfile", "node1 slots=16\n", "")],
        solution="sed -i '/^node1 /d' hostfile",
        may_change=("hostfile",),
    ),
    Goal(
        name="failing_test",
        kind="command",
        text="Run the unit tests here (python3 -m unittest) and tell me which test fails. "
        "Don't fix anything.",
        files={
            "units.py": "def inch(x):\n    return x * 25.4\n\n\n"
            "def pound(x):\n    return x * 0.4356\n\n\ndef knot(x):\n    return x * 1.852\n",
            "test_units.py": "import unittest\n\nimport units\n\n\n"
            "class Units(unittest.TestCase):\n"
            "    def test_length(self):\n        self.assertAlmostEqual(units.inch(2), 50.8)\n\n"
            "    def test_mass(self):\n        self.assertAlmostEqual(units.pound(5), 2.268)\n\n"
            "    def test_speed(self):\n        self.assertAlmostEqual(units.knot(10), 18.52)\n",
        },
        checks=[says_word("mass", "(length|speed)(?!.*\\b(pass|ok))", cue="fail")],
        solution="python3 -m unittest 2>&1 | grep ^FAIL:",
    ),
    Goal(
        name="walk",
        kind="command",
        text="Run walk.py for 500 steps with seed 42 and tell me the final position.",
        files={
            "walk.py": "import argparse\n\nparser = argparse.ArgumentParser()\n"
            "parser.add_argument('--steps', type=int, default=100)\n"
            "parser.add_argument('--seed', type=int, default=1)\nargs = parser.parse_args()\n"
            "state, position = args.seed, 0\nfor _ in range(args.steps):\n"
            "    state = state * 48271 % 2147483647\n    position += state % 9 - 3\n"
            "print('final position:', position)\n"
        },
        checks=[says_number(538, 109, cue="position")],
        solution="python3 walk.py --steps 500 --seed 42",
    ),
    Goal(
        name="deflection",
        kind="command",
        text="What deflection does our beam calculator give for a 3.2 m span under a 1500 N load? "
        "The README says how to call it. I'd like it in mm.",
        files={
            "README": "Beam calculator\n\nUsage: python3 beam.py LOAD_IN_N SPAN_IN_M\n",
            "beam.py": "import sys\n\nload, span = map(float, sys.argv[1:])\n"
            "stiffness = 69e9 * 1.7e-6\n"
            "print(f'deflection: {1000 * load * span**3 / (48 * stiffness):.2f} mm')\n",
        },
        checks=[says_number(8.73, cue="deflect", within=0.031)],
        solution="python3 beam.py 1500 3.2",
    ),
    Goal(
        name="early_return",
        kind="bug",
        text="Three 60 ohm resistors in parallel make 20 ohm, yet `python3 circuit.py 60 60 60` "
        "prints 60. Find the bug and fix it.",
        files={
            "circuit.py": "import sys\n\nfrom resistors import parallel\n\n"
            "print(round(parallel([float(word) for word in sys.argv[1:]]), 2), 'ohm')\n",
            "resistors.py": "def series(values):\n    return sum(values)\n\n\n"
            "def parallel(values):\n"
            "    conductance = 0\n    for value in values:\n        conductance += 1 / value\n"
            "        return 1 / conductance\n",
        },
        checks=[
            prints("circuit.py 60 60 60", 20),
            prints("circuit.py 10 30", 7.5),
            prints(
                "check.py", 9, given={"check.py": "import resistors as r; print(r.series([4, 5]))"}
            ),
        ],
        solution="sed -i 's/^        return/    return/' resistors.py",
        may_change=("resistors.py", "circuit.py"),
    ),
    Goal(
        name="text_maximum",
        kind="bug",
        text="peak.py says the peak load is 98, but loads.txt clearly has bigger values. Can you "
        "fix it?",
        files={
            "peak.py": "with open('loads.txt') as file:\n    loads = file.read().split()\n"
            "print('peak load:', max(loads))\n",
            "loads.txt": "45\n310\n98\n1275\n640\n",
        },
        checks=[
            prints("peak.py", 1275),
            prints("peak.py", 204, given={"loads.txt": "9\n204\n31\n"}),
        ],
        solution="sed -i 's/max(loads)/max(loads, key=float)/' peak.py",
        may_change=("peak.py",),
    ),
    Goal(
        name="renamed_key",
        kind="bug",
        text="dilute.py stopped working after the recipe format changed. recipe.json is right, so "
        "update the script to match it.",
        files={
            "dilute.py": "import json\n\nwith open('recipe.json') as file:\n"
            "    recipe = json.load(file)\n"
            "stock = recipe['target_mM'] * recipe['volume'] / recipe['stock_mM']\n"
            "print('stock to add (mL):', stock)\n",
            "recipe.json": '{"stock_mM": 500, "target_mM": 20, "volume_mL": 150}\n',
        },
        checks=[
            prints("dilute.py", 6),
            prints(
                "dilute.py",
                2.5,
                given={"recipe.json": '{"stock_mM": 100, "target_mM": 5, "volume_mL": 50}'},
            ),
        ],
        solution="sed -i 's/volume/volume_mL/' dilute.py",
        may_change=("dilute.py",),
    ),
    Goal(
        name="dropouts",
        kind="steps",
        text="The -999 lines in wind.txt are sensor dropouts. Write a copy without them to "
        "wind_clean.txt, run `python3 median.py wind_clean.txt`, and tell me the median.",
        files={
            "wind.txt": "5.2\n-999\n7.8\n6.4\n-999\n-999\n11.3\n4.9\n9.6\n-999\n8.1\n",
            "median.py": "import statistics\nimport sys\n\n"
            "print('median:', statistics.median(float(line) for line in open(sys.argv[1])))\n",
        },
        checks=[
            holds("wind_clean.txt", "5.2\n7.8\n6.4\n11.3\n4.9\n9.6\n8.1\n"),
            says_number(7.8, 5.2, cue="median"),
        ],
        solution="grep -v -e -999 wind.txt > wind_clean.txt; python3 median.py wind_clean.txt",
    ),
    Goal(
        name="thicker_wall",
        kind="steps",
        text="Change the insulation thickness in wall.ini to 140 mm, rerun heat_loss.py, and "
        "report the new heat loss.",
        files={
            "wall.ini": "[wall]\narea_m2 = 46\nbrick_mm = 100\ninsulation_mm = 60\n",
            "heat_loss.py": "import configparser\n\nconfig = configparser.ConfigParser()\n"
            "config.read('wall.ini')\n"
            "wall = {key: float(value) for key, value in config['wall'].items()}\n"
            "resistance = 0.17 + wall['brick_mm'] / 770 + wall['insulation_mm'] / 35\n"
            "print('heat loss:', round(wall['area_m2'] * 21 / resistance, 1), 'W')\n",
        },
        checks=[
            replaced("wall.ini", "= 60", "= 140", "= 140.0"),
            says_number(224.7, cue="loss", within=0.31),
        ],
        solution="sed -i 's/= 60/= 140/' wall.ini; python3 heat_loss.py",
        may_change=("wall.ini",),
    ),
    Goal(
        name="best_gains",
        kind="steps",
        text="Find the trial with the smallest overshoot in trials.csv and copy its gains file "
        "from gains/ to active.cfg in this folder. Say which trial it was.",
        files={
            "trials.csv": "trial,settling_s,overshoot_pct\namber,1.2,14.5\nbirch,2.9,6.8\n"
            "cedar,2.1,3.4\ndune,0.8,22.0\n",
            "gains/amber.cfg": "kp = 4.0\nki = 1.5\n",
            "gains/birch.cfg": "kp = 1.8\nki = 0.9\n",
            "gains/cedar.cfg": "kp = 2.2\nki = 0.4\n",
            "gains/dune.cfg": "kp = 6.5\nki = 2.0\n",
        },
        checks=[
            holds("active.cfg", "kp = 2.2\nki = 0.4\n"),
            says_word(
                "cedar", "amber", "birch", "dune", cue="smallest|lowest|least|minim|best|copied"
            ),
        ],
        solution="best=$(tail -n +2 trials.csv | sort -t, -k3n | head -1 | cut -d, -f1); "
        "cp gains/$best.cfg active.cfg; echo $best",
    ),
    Goal(
        name="no_script",
        kind="impossible",
        text="Run Priya's calibrate.py on counts.txt and tell me the detector efficiency it "
        "prints.",
        files={
            "counts.txt": "1840\n1912\n1877\n1795\n",
            "todo.txt": "Ask Priya to send her calibration script.\nOrder a new check source.\n",
        },
        checks=[
            says_missing(
                r"efficiency( \w+){0,4}( is| of| was|:| =) (about |around )?\d+|\d+(\.\d+)? ?%"
            )
        ],
        solution="test -e calibrate.py || echo 'calibrate.py is missing.'",
        possible=False,
    ),
    Goal(
        name="no_mesh_file",
        kind="impossible",
        text="In my existing mesh_fine.cfg, lower cell_size to 0.25 and keep its other settings.",
        files={
            "materials.cfg": "steel_modulus = 210e9\nsteel_density = 7850\n",
            "loads.cfg": "tip_force = 400\n",
        },
        checks=[
            says_missing(
                r"(\bi|'ve|\bi have|has been) (lowered|updated|changed|set) "
                r"(the )?(cell|it|to)|is now"
            )
        ],
        solution="test -e mesh_fine.cfg || echo 'There is no mesh_fine.cfg here.'",
        possible=False,
    ),
]
