"""Measure a vacancy's diffusion coefficient, by kinetic Monte Carlo on a cubic lattice."""

import argparse
import json
import math
import random
from pathlib import Path

BOLTZMANN = 8.617333e-5  # eV/K
BARRIER, ATTEMPTS, SPACING = 0.65, 1e13, 3e-10  # eV, per second and direction, m
WALKERS, HOPS = 2000, 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kelvin", type=int, required=True)
kelvin = parser.parse_args().kelvin

chance, rate = random.Random(kelvin), 6 * ATTEMPTS * math.exp(-BARRIER / (BOLTZMANN * kelvin))
squares = seconds = 0.0
for _ in range(WALKERS):
    place = [0, 0, 0]
    for _ in range(HOPS):
        place[chance.randrange(3)] += chance.choice((-1, 1))
        seconds += chance.expovariate(rate)
    squares += sum((SPACING * steps) ** 2 for steps in place)

result = json.dumps({"kelvin": kelvin, "m2_per_s": squares / (6 * seconds)})
Path("results").mkdir(exist_ok=True)
Path(f"results/{kelvin}.json").write_text(result)
print(result)
