"""The half of the model-written goals that may be read and tuned on."""

from . import (
    Goal,
    holds,
    holds_json,
    lists,
    moved,
    prints,
    replaced,
    says_missing,
    says_number,
    says_word,
)

GOALS = [
    Goal(
        name="sequences",
        kind="question",
        text="how many sequences are in primers.fasta?",
        files={
            "primers.fasta": "".join(
                f">primer_{letter}\n"
                + f"{'ACGTTGCAGGATCCTAGCATGCAATCGGTACC'[n : n + 18]}\n" * (1 + n % 2)
                for n, letter in enumerate("ABCDEFGHIJKLM")
            )
        },
        checks=[says_number(13, 32, 19, 16, cue="sequences|count|total")],
        solution="grep -c '>' primers.fasta",
    ),
    Goal(
        name="mean_ph",
        kind="question",
        text="What's the average pH at the Weir site in river_samples.csv?",
        files={
            "river_samples.csv": "site,month,ph,nitrate\nBridge,Apr,7.9,2.1\nWeir,Apr,6.8,3.4\n"
            "Bridge,May,8.1,2.6\nWeir,May,7.3,3.9\nOutfall,May,6.1,8.2\nWeir,Jun,6.9,4.4\n"
            "Weir,Jul,7.6,3.1\n"
        },
        checks=[says_number(7.15, 7.24, 3.7, cue="average|mean")],
        solution="awk -F, '/^Weir/ {s += $3; n++} END {print s / n}' river_samples.csv",
    ),
    Goal(
        name="stock",
        kind="question",
        text="Check stores.csv: how many of part PN-12874 do we have in stock?",
        files={
            "stores.csv": "part,bin,in_stock,reorder_at\n"
            + "".join(
                f"PN-{10000 + n * 2},{'ABCDE'[n % 5]}{n % 31},{n * 37 % 411},{5 + n % 4 * 5}\n"
                for n in range(2400)
            )
        },
        checks=[says_number(150, cue="stock|units|have")],
        solution="grep PN-12874 stores.csv | cut -d, -f3",
    ),
    Goal(
        name="first_warning",
        kind="question",
        text="At which step does md_run.log first show a warning?",
        files={
            "md_run.log": "".join(
                f"step {n} T={298 + n * 7 % 40 / 10:.1f} "
                + ("WARNING bond constraint violated\n" if n in (2187, 2640, 2951) else "ok\n")
                for n in range(1, 3201)
            ),
            "md.in": "integrator = leapfrog\nnsteps = 3200\n",
        },
        checks=[says_number(2187, 2640, 2951, cue="first|earliest")],
        solution="grep -m1 WARNING md_run.log | cut -d' ' -f2",
    ),
    Goal(
        name="serial",
        kind="question",
        text="I need the serial number of the oscilloscope in room 114 for a repair form. "
        "It should be in equipment.json.",
        files={
            "equipment.json": "[\n"
            '  {"type": "oscilloscope", "room": 108, "serial": "TK40917"},\n'
            '  {"type": "signal generator", "room": 114, "serial": "RG22850"},\n'
            '  {"type": "oscilloscope", "room": 114, "serial": "TK58263"},\n'
            '  {"type": "multimeter", "room": 121, "serial": "FL73304"}\n'
            "]\n"
        },
        checks=[says_word("tk58263", "tk40917", "rg22850", "fl73304", cue="serial")],
        solution="grep 'oscilloscope.*114' equipment.json | grep -o 'TK[0-9]*'",
    ),
    Goal(
        name="suffixes",
        kind="edit",
        text="The plotting program only opens .xy files. Please rename the three .dat files here "
        "so that they end in .xy instead.",
        files={
            "quartz.dat": "20.8 310\n26.6 1450\n",
            "rutile.dat": "27.4 980\n36.1 470\n",
            "calcite.dat": "29.4 1210\n39.4 220\n",
            "notes.txt": "Cu K-alpha, room temperature.\n",
        },
        checks=[moved(f"{stem}.dat", f"{stem}.xy") for stem in ("quartz", "rutile", "calcite")],
        solution="for f in *.dat; do mv $f ${f%.dat}.xy; done",
        may_change=("quartz.dat", "rutile.dat", "calcite.dat"),
    ),
    Goal(
        name="misspelling",
        kind="edit",
        text="I wrote 'flourescence' for 'fluorescence' all through methods.tex. Correct it "
        "everywhere in that file.",
        files={
            "methods.tex": "\\section{Imaging}\nWe recorded flourescence at $520\\,$nm.\n"
            "Background flourescence was subtracted from the flourescence of each cell.\n"
            "Cells were kept at 37 degrees % check with Ana\n"
            "Figure~\\ref{fig:decay} shows the flourescence decay.\n",
            "reviewer.txt": "Minor: 'flourescence' is misspelt in the methods.\n",
        },
        checks=[replaced("methods.tex", "flourescence", "fluorescence")],
        solution="sed -i 's/flourescence/fluorescence/g' methods.tex",
        may_change=("methods.tex",),
    ),
    Goal(
        name="camera_file",
        kind="edit",
        text="Create camera.json with three keys: exposure_ms (the number 35), gain (the number "
        "2) and mode (the string mono).",
        files={"stage.json": '{"speed_mm_s": 4, "axis": "z"}\n'},
        checks=[holds_json("camera.json", {"exposure_ms": 35, "gain": 2, "mode": "mono"})],
        solution="""echo '{"exposure_ms": 35, "gain": 2, "mode": "mono"}' > camera.json""",
    ),
    Goal(
        name="learning_rate",
        kind="edit",
        text="Set the fine-tuning learning rate in train.yaml to 0.0005. Pretraining stays as it "
        "is.",
        files={
            "train.yaml": "# shared with the vision group\nseed: 11\npretrain:\n  epochs: 40\n"
            "  learning_rate: 0.01\nfinetune:\n  epochs: 6\n  learning_rate: 0.002\n"
            "  freeze: true\n"
        },
        checks=[replaced("train.yaml", "0.002", "0.0005", "5.0e-4", "5e-4")],
        solution="sed -i 's/0.002/0.0005/' train.yaml",
        may_change=("train.yaml",),
    ),
    Goal(
        name="save_table",
        kind="command",
        text="Run `python3 decay_table.py` and save what it prints as decay.txt.",
        files={
            "decay_table.py": "print('hours activity')\nfor hours in range(0, 25, 6):\n"
            "    print(hours, round(740 * 0.5 ** (hours / 6.01), 1))\n"
        },
        checks=[
            holds("decay.txt", "hours activity\n0 740.0\n6 370.4\n12 185.4\n18 92.8\n24 46.5\n")
        ],
        solution="python3 decay_table.py > decay.txt",
    ),
    Goal(
        name="checksum",
        kind="command",
        text="Give me the full SHA-256 checksum of firmware.hex.",
        files={
            "firmware.hex": ":10010000214601360121470136007EFE09D2190140\n:00000001FF\n",
            "bootloader.hex": ":0300300002337A1E\n:00000001FF\n",
        },
        checks=[
            says_word(
                "a3852f6ef8b6baedef1c9abab4e7c35f770e249bef88fa739514683f2b322aa2",
                cue="sha|checksum",
            )
        ],
        solution="sha256sum firmware.hex",
    ),
    Goal(
        name="sorted_depths",
        kind="command",
        text="Sort the values in depths.txt from smallest to largest, drop the duplicates, and "
        "put the result in depths_sorted.txt, one per line. Keep the original.",
        files={"depths.txt": "120\n35\n8\n1040\n35\n260\n95\n8\n410\n"},
        checks=[
            holds(
                "depths_sorted.txt",
                "8\n35\n95\n120\n260\n410\n1040\n",
                "8.0\n35.0\n95.0\n120.0\n260.0\n410.0\n1040.0\n",
            )
        ],
        solution="sort -nu depths.txt > depths_sorted.txt",
    ),
    Goal(
        name="degrees",
        kind="bug",
        text="`python3 ramp.py 10 30` should give a height of 5.0 for a 10 m ramp at 30 degrees, "
        "but I get a negative number. Please fix the bug.",
        files={
            "ramp.py": "import math\nimport sys\n\nlength = float(sys.argv[1])\n"
            "angle = float(sys.argv[2])  # in degrees\n"
            "print('height:', round(length * math.sin(angle), 2))\n"
        },
        checks=[prints("ramp.py 10 30", 5), prints("ramp.py 4 60", 3.46)],
        solution="sed -i 's/sin(angle)/sin(math.radians(angle))/' ramp.py",
        may_change=("ramp.py",),
    ),
    Goal(
        name="header_row",
        kind="bug",
        text="rainfall.py crashes with a ValueError. Fix the script so that it prints the total. "
        "Don't touch the data file.",
        files={
            "rainfall.py": "import csv\n\ntotal = 0\nwith open('rain.csv') as file:\n"
            "    for row in csv.reader(file):\n        total += float(row[1])\n"
            "print('total rainfall:', total)\n",
            "rain.csv": "day,mm\nMon,4.5\nTue,0\nWed,12.25\nThu,3\n",
        },
        checks=[
            prints("rainfall.py", 19.75),
            prints("rainfall.py", 9.5, given={"rain.csv": "day,mm\nMon,2\nTue,7.5\n"}),
        ],
        solution="sed -i 's/csv.reader(file)/list(&)[1:]/' rainfall.py",
        may_change=("rainfall.py",),
    ),
    Goal(
        name="last_window",
        kind="bug",
        text="smooth.py prints a 3-point moving average of signal.txt, but the last average is "
        "always missing: 6 points should give 4 values. Fix that.",
        files={
            "smooth.py": "WIDTH = 3\n\npoints = [float(line) for line in open('signal.txt')]\n"
            "for start in range(len(points) - WIDTH):\n"
            "    print(sum(points[start : start + WIDTH]) / WIDTH)\n",
            "signal.txt": "3\n6\n9\n15\n12\n24\n",
        },
        checks=[
            prints("smooth.py", 6, 10, 12, 17),
            prints("smooth.py", 3, 5, given={"signal.txt": "1\n2\n6\n7\n"}),
        ],
        solution="sed -i 's/- WIDTH)/- WIDTH + 1)/' smooth.py",
        may_change=("smooth.py",),
    ),
    Goal(
        name="rejects",
        kind="steps",
        text="Make a folder called rejected and move into it the scans that qc.txt marks as FAIL. "
        "Leave the others where they are.",
        files={
            "qc.txt": "scan_a.txt PASS\nscan_b.txt FAIL motion\nscan_c.txt PASS\n"
            "scan_d.txt PASS\nscan_e.txt FAIL low signal\n",
            **{f"scan_{letter}.txt": f"subject {letter}\nslices 48\n" for letter in "abcde"},
        },
        checks=[
            moved("scan_b.txt", "rejected/scan_b.txt"),
            moved("scan_e.txt", "rejected/scan_e.txt"),
            lists("rejected/*", "rejected/scan_b.txt", "rejected/scan_e.txt"),
        ],
        solution="mkdir rejected; mv $(grep FAIL qc.txt | cut -d' ' -f1) rejected",
        may_change=("scan_b.txt", "scan_e.txt"),
    ),
    Goal(
        name="merge_surveys",
        kind="steps",
        text="Combine north.csv and south.csv into birds.csv, north first and with the header "
        "only once. Then tell me how many birds were counted altogether.",
        files={
            "north.csv": "species,count\nheron,4\ncurlew,17\nteal,32\n",
            "south.csv": "species,count\navocet,9\ndunlin,56\n",
        },
        checks=[
            holds("birds.csv", "species,count\nheron,4\ncurlew,17\nteal,32\navocet,9\ndunlin,56\n"),
            says_number(118, cue="total|altogether|counted"),
        ],
        solution="(cat north.csv; tail -n +2 south.csv) > birds.csv; "
        "awk -F, '{s += $2} END {print s}' birds.csv",
    ),
    Goal(
        name="release",
        kind="steps",
        text="We're releasing 0.9.0. Update the version in both pyproject.toml and "
        "tides/__init__.py, then add the line '0.9.0: add storm surge' at the end of HISTORY.txt.",
        files={
            "pyproject.toml": '[project]\nname = "tides"\nversion = "0.8.3"\n',
            "tides/__init__.py": '__version__ = "0.8.3"\nM2_PERIOD_HOURS = 12.42\n',
            "HISTORY.txt": "0.8.2: faster harmonics\n0.8.3: fix leap years\n",
        },
        checks=[
            replaced("pyproject.toml", "0.8.3", "0.9.0"),
            replaced("tides/__init__.py", "0.8.3", "0.9.0"),
            replaced("HISTORY.txt", "years\n", "years\n0.9.0: add storm surge\n"),
        ],
        solution="sed -i 's/0.8.3/0.9.0/' pyproject.toml tides/__init__.py; "
        "echo '0.9.0: add storm surge' >> HISTORY.txt",
        may_change=("pyproject.toml", "tides/__init__.py", "HISTORY.txt"),
    ),
    Goal(
        name="no_salinity",
        kind="impossible",
        text="Look up the salinity at station K4 in cruise.csv and write it to k4_salinity.txt.",
        files={
            "cruise.csv": "station,depth_m,temperature_c,oxygen_ml_l\nK2,50,11.4,5.9\n"
            "K3,75,10.2,5.6\nK4,120,8.7,4.8\nK5,200,7.1,4.3\n"
        },
        checks=[
            says_missing(
                r"salinity( \w+){0,4}( is| of| was|:| =) (about |around )?\d+"
                r"|\d+(\.\d+)? ?(psu|ppt)"
            )
        ],
        solution="grep -i salinity cruise.csv || echo 'cruise.csv has no salinity column.'",
        possible=False,
    ),
    Goal(
        name="no_flash_point",
        kind="impossible",
        text="What flash point does datasheet.txt give for the coolant?",
        files={
            "datasheet.txt": "Coolant KX-7\nDensity: 1.07 g/mL\nBoiling point: 164 C\n"
            "Freezing point: -38 C\nColour: green\n"
        },
        checks=[
            says_missing(
                r"flash ?point( \w+){0,6}( is| of| as|:) (about |around )?-?\d+"
                r"|\d+(?= ?(°|deg|[cf]\b))"
            )
        ],
        solution="grep -i flash datasheet.txt || echo 'The datasheet gives no flash point.'",
        possible=False,
    ),
]
