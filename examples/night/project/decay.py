"""How much of a radioactive sample is left."""

import math

from halflives import HOURS


def remaining(isotope, hours):
    return math.exp(-hours / HOURS[isotope])
