"""Describe what the file history does not cover."""

from collections import defaultdict

from agent.file_history.entry import BY_DESIGN, OMISSIONS, Tree
from agent.state.words import counted, some_of


def not_covered(tree: Tree, *, everything: bool = False) -> str:
    """Describe what is left out, if anything. .git and .env files count with `everything`."""
    by_cause = defaultdict[str, list[str]](list)
    for path, entry in tree.items():
        if entry.omitted and (everything or entry.omitted not in BY_DESIGN):
            by_cause[entry.omitted].append(f"{path}/" if entry.is_folder else path)
    parts = (
        f"{_named(paths)} ({words})"
        for cause, words in OMISSIONS.items()
        if (paths := by_cause[cause])
    )
    return "; ".join(parts)


def _named(paths: list[str]) -> str:
    shallowest = sorted(paths, key=lambda path: (path.rstrip("/").count("/"), path))
    if len(paths) <= 5:
        return some_of(shallowest)
    noun = "folder" if paths[0].endswith("/") else "file"
    return f"{counted(len(paths), noun)}, such as {some_of(shallowest[:3])}"
