"""Installed outside the checkout, the `stayer` command runs."""

import os
import subprocess
import sys

import pytest
from lab import ROOT

pytestmark = pytest.mark.slow

OWN_ENVIRONMENT = dict(os.environ)  # pip needs the real home, for its settings and cache


def sh(*command):
    subprocess.run(command, check=True, env=OWN_ENVIRONMENT, cwd=ROOT.parent)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs(lab, source):
    venv, clone = lab.scratch / "venv", lab.scratch / "clone"
    sh("git", "clone", "-q", ROOT, clone)
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "-q", "--python", venv / "bin/python")
    package = f"git+{clone.as_uri()}"
    if source == "wheel":
        sh(*pip, "wheel", "--no-deps", "-w", lab.scratch, clone)
        [package] = lab.scratch.glob("stayer-*.whl")
    sh(*pip, "install", "--no-compile", package)
    lab.write("notes.txt", "catalyst")
    goal = ["--goal", "Analyze catalyst performance", "--mock-delay", "0", "--check", "true"]
    ran = subprocess.run([venv / "bin/stayer", *goal], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "The best matches are notes.txt." in ran.stdout
