"""A run's workspace, with what its file tools and its sandbox may not read or change."""

from pathlib import Path

from agent.jobs.sandbox import Sandbox
from agent.runtime.setup import Setup
from agent.state.context_files import AGENTS_FILE, SKILLS_FOLDER
from agent.state.options import Options
from agent.store.ownership import stored_names
from agent.tools.workspace import Workspace


def workspace_of(setup: Setup) -> Workspace:
    return Workspace.of(setup.options, setup.given.dir, _trusted(setup))


def sandbox_of(setup: Setup) -> Sandbox:
    return Sandbox(setup.options, _trusted(setup), stored_folders(setup.options, setup.given.dir))


def stored_folders(options: Options, dir: Path) -> list[Path]:
    """Return the folders that hold agents' records."""
    folders, usual, mirror = [dir], options.root / "checkpoints", Path(options.mirror or "")
    if usual != dir and usual.is_dir() and stored_names(usual):
        folders.append(usual)
    if mirror.is_absolute():
        folders.append(mirror)
    return folders


def _trusted(setup: Setup) -> tuple[Path, ...]:
    """Return the files that tell the agent what to do."""
    options = setup.options
    ours = (options.plan, options.instructions, options.mcp, *options.tools)
    if options.context_files:  # or else a tool's result could become a lasting order
        skills = (skill.path for skill in setup.context_files.skills)  # one may be a link
        ours = (*ours, AGENTS_FILE, SKILLS_FOLDER, *skills)
    return tuple(options.root / name for name in ours if name)
