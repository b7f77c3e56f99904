"""A run's workspace, with what its file tools and its sandbox may not read or change."""

from collections.abc import Callable
from pathlib import Path

from agent.jobs.sandbox import Sandbox
from agent.protection.patterns import Patterns
from agent.runtime.setup import Setup
from agent.state.context_files import AGENTS_FILE, SKILLS_FOLDER
from agent.state.options import Options
from agent.store.layout import WORKERS, Home, owner_of
from agent.store.ownership import is_agent, stored_names
from agent.tools.workspace import Workspace


def workspace_of(setup: Setup) -> Workspace:
    root, protected = setup.options.root, Patterns(setup.options.protect)
    return Workspace(root, _stored_state(setup.dir, root), _trusted(setup), protected)


def sandbox_of(setup: Setup) -> Sandbox:
    return Sandbox(setup.options, _trusted(setup), stored_folders(setup.options, setup.dir))


def stored_folders(options: Options, dir: Path) -> list[Path]:
    """Those that hold agents' records."""
    usual, mirror = options.root / "checkpoints", Path(options.mirror or "")
    has_others = usual != dir and usual.is_dir() and stored_names(usual)
    return [dir, *[usual] * bool(has_others), *[mirror] * mirror.is_absolute()]


def _trusted(setup: Setup) -> tuple[Path, ...]:
    """The files that tell the agent what to do."""
    options = setup.options
    ours = (options.plan, options.instructions, options.mcp, *options.tools)
    if options.context_files:  # or else a tool's result could become a lasting order
        skills = (skill.path for skill in setup.context_files.skills)  # one may be a link
        ours = (*ours, AGENTS_FILE, SKILLS_FOLDER, *skills)
    return tuple(options.root / name for name in ours if name)


def _stored_state(dir: Path, root: Path) -> Callable[[Path], bool]:
    folded = Path(str(dir).casefold())  # macOS takes a name in any letter case
    usual = root / "checkpoints"  # other agents may be kept there, or a model's weights
    usual_folded = Path(str(usual).casefold())

    def is_stored_state(path: Path) -> bool:
        path = Path(str(path).casefold())
        if usual_folded in path.parents:
            top = path.relative_to(usual_folded).parts[0]
            if top in ("users", WORKERS) or Home(usual, owner_of(top) or top).journal.is_dir():
                return True
        if not root.is_relative_to(dir):
            return path.is_relative_to(folded)
        # Agents are kept in the workspace itself, or above it: only their own files are private.
        top = next(iter(path.relative_to(folded).parts), "")
        name = owner_of(top)
        home = Home(dir, name) if name else None
        return top in ("users", WORKERS) or bool(home and is_agent(home, home.backups()))

    return is_stored_state
