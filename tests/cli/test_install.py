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


def test_installed_from_a_wheel_and_from_a_git_url(lab):
    venv, clone = lab.scratch / "venv", lab.scratch / "clone"
    sh("git", "clone", "-q", ROOT, clone)
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "-q", "--python", venv / "bin/python")
    sh(*pip, "wheel", "--no-deps", "-w", lab.scratch, clone)
    [wheel] = lab.scratch.glob("stayer-*.whl")
    lab.write("notes.txt", "catalyst")
    goal = ["--goal", "Analyze catalyst performance", "--mock-delay", "0", "--check", "true"]
    for package in (wheel, f"git+{clone.as_uri()}"):
        assert not (venv / "bin/stayer").exists()
        sh(*pip, "install", "--no-compile", package)
        ran = subprocess.run([venv / "bin/stayer", *goal], capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        assert "The best matches are notes.txt." in ran.stdout
        sh(*pip, "uninstall", "-y", "stayer")
