"""Write measurements.csv. The data are synthetic: Arrhenius rates with 4% noise, from a seed."""

import csv
import math
import random
from pathlib import Path

GAS_CONSTANT = 8.314  # J/(mol K)
# Made-up catalysts: the rate constant at 500 K in 1/s, and the activation energy in kJ/mol.
CATALYSTS = {"A-12": (0.21, 62), "B-07": (0.34, 48), "C-31": (0.18, 91), "D-55": (0.09, 74)}

noise = random.Random(1)
with Path(__file__).with_name("measurements.csv").open("w", newline="") as file:
    rows = csv.writer(file, lineterminator="\n")
    rows.writerow(["source", "catalyst", "temperature_K", "rate_constant_per_s"])
    for name, (at_500, energy) in CATALYSTS.items():
        for kelvin in range(460, 561, 20):
            rate = at_500 * math.exp(1000 * energy / GAS_CONSTANT * (1 / 500 - 1 / kelvin))
            rows.writerow(["synthetic", name, kelvin, f"{rate * noise.gauss(1, 0.04):.4g}"])
