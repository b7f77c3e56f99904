"""Fit the Arrhenius law to all that is in results/."""

import json
import math
from pathlib import Path
from statistics import linear_regression

BOLTZMANN = 8.617333e-5  # eV/K

runs = [json.loads(path.read_text()) for path in Path("results").glob("*.json")]
slope, _ = linear_regression(
    [1 / (BOLTZMANN * run["kelvin"]) for run in runs], [math.log(run["m2_per_s"]) for run in runs]
)
print(f"Activation energy: {-slope:.3f} eV, from {len(runs)} temperatures")
