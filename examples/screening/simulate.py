"""Predict a catalyst's rate of hydrogen evolution from its binding energy.

    python simulate.py BINDING_EV

A two-step microkinetic model, integrated in time until the surface settles. Hydrogen that binds
weakly is slow to adsorb, and hydrogen that binds strongly is slow to leave.
"""

import json
import math
import sys
from pathlib import Path

KT = 0.025693  # eV, at 25 C
OVERPOTENTIAL = 0.1  # V
ADSORPTION, RELEASE = 200.0, 50.0  # per site and second, with no driving force


def rate(binding):
    adsorb = ADSORPTION * math.exp((OVERPOTENTIAL - binding) / (2 * KT))
    undo = ADSORPTION * math.exp((binding - OVERPOTENTIAL) / (2 * KT))
    release = RELEASE * math.exp((OVERPOTENTIAL + binding) / (2 * KT))
    coverage, step = 0.0, 0.01 / (adsorb + undo + release)
    for _ in range(5000):
        coverage += step * (adsorb * (1 - coverage) - (undo + release) * coverage)
    return release * coverage


binding = float(sys.argv[1])
result = json.dumps({"binding": binding, "rate": round(rate(binding), 3)})
Path("results").mkdir(exist_ok=True)
Path(f"results/{binding:+.4f}.json").write_text(result)
print(result)
