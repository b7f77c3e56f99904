"""Folders that programs make in a workspace, and that nobody edits by hand."""

from collections.abc import Container

CACHES = ("__pycache__", ".pytest_cache")  # running a test writes these beside it


def is_environment(folder: str, names: Container[str]) -> bool:
    """Whether a folder that holds these names is one of installed packages."""
    is_for_node = folder.rpartition("/")[2] == "node_modules"
    return is_for_node or "pyvenv.cfg" in names or "conda-meta" in names
