"""Four steps of a small catalyst study: `python3 steps.py analyse|simulate|validate|report`.

Each reads what the earlier ones left in out/, writes its own file there, and returns a summary.
"""

import csv
import json
import math
import random
import statistics
import sys
from pathlib import Path

HERE = Path(__file__).parent
OUT = HERE / "out"
GAS_CONSTANT = 8.314  # J/(mol K)
KELVIN = 550
TANKS, RESIDENCE_SECONDS, MOLECULES = 5, 1.0, 1_500_000


def save(name: str, value: dict) -> None:
    OUT.mkdir(exist_ok=True)
    (OUT / f"{name}.json").write_text(json.dumps(value, indent=2) + "\n")


def load(name: str) -> dict:
    return json.loads((OUT / f"{name}.json").read_text())


def analyse() -> str:
    """Fit the Arrhenius law to each catalyst in measurements.csv, and rank them at 550 K."""
    with (HERE / "measurements.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    fits = {}
    for name in sorted({row["catalyst"] for row in rows}):
        own = [row for row in rows if row["catalyst"] == name]
        x = [1 / float(row["temperature_K"]) for row in own]
        y = [math.log(float(row["rate_constant_per_s"])) for row in own]
        slope, intercept = statistics.linear_regression(x, y)
        fits[name] = {
            "activation_kJ_per_mol": -slope * GAS_CONSTANT / 1000,
            "rate_per_s": math.exp(intercept + slope / KELVIN),
            "r_squared": statistics.correlation(x, y) ** 2,
        }
    best = max(fits, key=lambda name: fits[name]["rate_per_s"])
    save("analysis", {"best": best, "fits": fits})
    return f"{best} is the fastest of {len(fits)} at {KELVIN} K: {fits[best]['rate_per_s']:.3f} /s."


def simulate() -> str:
    """Follow molecules through stirred tanks in series that hold the best catalyst."""
    analysis = load("analysis")
    rate = analysis["fits"][analysis["best"]]["rate_per_s"]
    draw = random.Random(2).expovariate
    reacted = sum(
        draw(rate) < sum(draw(TANKS / RESIDENCE_SECONDS) for _ in range(TANKS))
        for _ in range(MOLECULES)
    )
    save("simulation", {"rate_per_s": rate, "conversion": reacted / MOLECULES})
    return f"{reacted / MOLECULES:.2%} of {MOLECULES:,} molecules reacted."


def validate() -> str:
    """Check the simulated conversion against the exact formula for tanks in series."""
    simulation = load("simulation")
    exact = 1 - (1 + simulation["rate_per_s"] * RESIDENCE_SECONDS / TANKS) ** -TANKS
    errors = abs(simulation["conversion"] - exact) / math.sqrt(exact * (1 - exact) / MOLECULES)
    verdict = f"The simulation is {errors:.1f} standard errors from the exact {exact:.2%}."
    if errors > 4:
        raise ValueError(verdict)
    save("validation", {"exact": exact, "verdict": verdict})
    return verdict


def report() -> str:
    """Write out/report.md from the results of the other steps."""
    analysis, simulation, validation = map(load, ("analysis", "simulation", "validation"))
    lines = [
        "# Catalyst performance (synthetic data)\n",
        f"| Catalyst | Activation energy, kJ/mol | Rate at {KELVIN} K, 1/s | R² |",
        "|---|---|---|---|",
        *(
            f"| {name} | {fit['activation_kJ_per_mol']:.1f} | {fit['rate_per_s']:.3f} "
            f"| {fit['r_squared']:.4f} |"
            for name, fit in analysis["fits"].items()
        ),
        f"\n{analysis['best']} converts {simulation['conversion']:.2%} in {TANKS} stirred tanks.",
        validation["verdict"],
    ]
    (OUT / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return f"Wrote out/report.md: {analysis['best']} converts {simulation['conversion']:.2%}."


STEPS = {step.__name__: step for step in (analyse, simulate, validate, report)}

if __name__ == "__main__":
    print(STEPS[sys.argv[1]]())
