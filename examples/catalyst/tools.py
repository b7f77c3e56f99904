"""The same steps, for a model. Each only rewrites its own file, so it is safe to repeat."""

import steps

from agent import tool

analyse = tool(repeatable=True)(steps.analyse)
simulate = tool(repeatable=True)(steps.simulate)
validate = tool(repeatable=True)(steps.validate)
report = tool(repeatable=True)(steps.report)
