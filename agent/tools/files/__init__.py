"""The file tools. Each says what it left out, and changes only what it was asked to."""

from collections.abc import Callable

from agent.tools.files.edit import edit_file
from agent.tools.files.listing import list_files
from agent.tools.files.read import read_file
from agent.tools.files.search import search_files
from agent.tools.files.write import write_file

__all__ = ["TOOLS", "edit_file", "list_files", "read_file", "search_files"]

TOOLS: tuple[Callable[..., str], ...] = (read_file, write_file, edit_file, list_files, search_files)
