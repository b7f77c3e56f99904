"""Run Stayer from a checkout; the same as the installed `stayer` command."""

import os
import sys

# The checkout may be an agent's workspace. If it stayed on the import path, a new file there,
# such as yaml.py, would be run in place of a library. So only the package comes from it.
checkout = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
if sys.path[0] == checkout:
    del sys.path[0]
if "agent" not in sys.modules:
    from importlib import machinery, util

    spec = machinery.PathFinder.find_spec("agent", [checkout])
    assert spec and spec.loader
    sys.modules["agent"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["agent"])

if __name__ == "__main__":
    from agent.cli import main

    main()
