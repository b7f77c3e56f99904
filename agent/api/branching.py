"""Check `--worktree`, choose a new agent's branch, and say what its worktree has and lacks."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from agent.common.errors import UsageError
from agent.common.fs import start_of
from agent.common.git import GitError, ask_git, changed_paths, git
from agent.common.settings import is_env_file
from agent.common.text import counted, printable, some_of
from agent.runtime.setup import Setup
from agent.state.apply import replay
from agent.state.options import Branch
from agent.store.layout import AgentPaths
from agent.workspace.borrowing import OUTPUT, editable_installs, ignored, untracked
from agent.workspace.protection import scripts_of, search
from agent.workspace.walk import Patterns
from agent.workspace.worktree import SECONDS, Worktree, place_for


def new_branch(setup: Setup) -> Branch:
    """Describe a branch from the checkout's HEAD. It gets its name and place from `reserved`."""
    root = setup.options.root
    try:
        checkout = Path(git(root, "rev-parse", "--show-toplevel"))
    except GitError as error:
        raise UsageError(f"--worktree needs a git repository at {root}, but {error}") from None
    if not (base := ask_git(root, "rev-parse", "--verify", "HEAD")):
        raise UsageError(f"--worktree starts from a commit, and {checkout} has none yet.")
    if root != checkout and not git(root, "ls-tree", base):
        raise UsageError(f"--worktree has only committed files, and {root} has none.")
    place = place_for(AgentPaths(setup.given.dir, "")).parent
    if any(map(place.is_relative_to, (checkout, setup.given.dir))):
        raise UsageError(f"{place} is in the checkout or in --dir. Set XDG_DATA_HOME elsewhere.")
    names, is_named = list(ignored(checkout)), _named_in(setup)
    others = (one for one in untracked(checkout) if is_named(os.path.relpath(checkout / one, root)))
    inside = (one for one in map(Path, setup.options.writable) if checkout in one.parents)
    writable = (str(one.relative_to(checkout)) for one in inside)
    return Branch(
        base=base,
        checkout=str(checkout),
        repository=str((root / git(root, "rev-parse", "--git-common-dir")).resolve()),
        subfolder=str(root.relative_to(checkout)),
        untracked=(*others, *writable, *search(checkout, Patterns(), [""]).env_files),
        python_path=tuple(editable_installs(checkout, names)[0]),
    )


def reserved(branch: Branch, paths: AgentPaths, commit: str) -> Branch | None:
    """Make this agent's branch at a commit, or return None if its name is taken."""
    branch = replace(branch, name=f"stayer/{paths.id}", worktree=str(place_for(paths)))
    return branch if Worktree(branch).reserve(commit) else None


def name_taken(id: str) -> UsageError:
    return UsageError(f"The branch stayer/{id} exists already. Delete it, or choose another --id.")


def remarks_on(worktree: Worktree, setup: Setup) -> Iterator[str]:
    """Say how a new worktree differs from the checkout."""
    checkout, top = Path(worktree.branch.checkout), Path(worktree.branch.worktree)
    paths = (one for one in changed_paths(checkout, SECONDS) if checkout / one != setup.given.dir)
    if lacking := [printable(path) for path in paths if path not in worktree.borrowed]:
        count = counted(len(lacking), "uncommitted change")
        yield f"The worktree lacks your {count}: {some_of(lacking)}."
    if worktree.borrowed:
        links = (
            "read-only to commands unless --writable names them"
            if setup.options.has_sandbox
            else "writable, as there is no sandbox"
        )
        names = some_of(sorted(map(printable, worktree.borrowed), key=lambda name: "/" in name), 10)
        yield f"From your checkout: {names}. Small files are copies; the rest are links, {links}."
    folders = (one.name for one in checkout.glob("*/") if one != setup.given.dir)
    if outputs := sorted(n for n in folders if OUTPUT.search(f"{n}/") and not (top / n).exists()):
        yield f"Left out, so that the agent can write its own: {some_of(outputs, 10)}."
    if others := editable_installs(checkout, (f"{name}/" for name in worktree.borrowed))[1]:
        yield f"These editable installs still import your checkout's code: {some_of(others)}."
    if (top / ".gitmodules").exists():
        yield "Submodules are empty in the worktree."
    if worktree.filters:
        yield f"These git filters are not run in the worktree: {some_of(sorted(worktree.filters))}."


def _named_in(setup: Setup) -> Callable[[str], bool]:
    """Return a test of whether the person has pointed the agent at a path in its workspace."""
    options, files = setup.options, setup.context_files
    tasks = [one.definition for one in replay(setup.state, setup.revision.events).tasks.values()]
    commands = filter(None, (options.check, *(text for t in tasks for text in (t.check, t.run))))
    servers = start_of(options.root / options.mcp, 100_000) if options.mcp else ""
    text = str((options.check, tasks, servers, files.sources, files.nested, files.skills))
    named = {*scripts_of(commands, options.root), *re.findall(r"(?:\./)?([\w./-]*\w)", text)}
    patterns = Patterns((*options.protect, *options.edit))
    return lambda path: path in named or patterns.covers(path) or is_env_file(Path(path).name)
