"""The form of the id that an agent gets when the user gives it none."""

import re

GENERATED_ID = re.compile(r"agent_\d{8}_\d{6}(-\d+)?")
