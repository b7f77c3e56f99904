import unittest

from decay import remaining


class Decay(unittest.TestCase):
    def test_a_dose_after_half_a_day(self):
        self.assertAlmostEqual(remaining("Tc-99m", 12), 0.25, places=2)
