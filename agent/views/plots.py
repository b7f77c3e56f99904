"""Find the plots of a report, and embed them. Only what the file tools may read is reached."""

import base64
import os
from pathlib import Path
from urllib.parse import quote

from agent.common.errors import ToolError
from agent.common.redaction import Redactor
from agent.state.model import AgentState
from agent.store.layout import AgentPaths
from agent.tools import documents, file_text, images
from agent.workspace.access import Workspace
from agent.workspace.hiding import Hiding

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf")
MOST_PLOTS = 40
MOST_BYTES = 10_000_000  # of all of them, once encoded


class Plots:
    def __init__(self, paths: AgentPaths, state: AgentState, redactor: Redactor) -> None:
        self._workspace = Workspace.of(state.options, paths.dir, (), Hiding(state.options))
        self._folder, self._redactor, self._room = paths.folder.resolve(), redactor, MOST_BYTES
        self.made: list[Path] = []  # by the agent
        self.tried: set[Path] = set()  # those that the page shows, or has found fault with

    def find(self, given: str) -> Path | None:
        """Return the image that a path names, unless the file tools would refuse it."""
        if not given.lower().endswith(SUFFIXES):
            return None
        try:
            path = file_text.path_to_read(self._workspace, given)
            return path if path.is_file() else None
        except (ToolError, OSError, ValueError):
            return None

    def name(self, path: Path) -> str:
        return self._redactor.text(self._workspace.name_of(path))

    def link(self, path: Path) -> str:
        """Return a plot's address, relative to the agent's folder."""
        return quote(os.fsencode(self._redactor.text(os.path.relpath(path, self._folder))))

    def embed(self, path: Path) -> tuple[str, str]:
        """Return a plot as a data URL, or else the reason why it is left out."""
        if len(self.tried) == MOST_PLOTS:
            return "", f"the page shows only {MOST_PLOTS} plots."
        self.tried.add(path)
        try:
            data, kind = self._read(path)
        except (ToolError, OSError) as error:
            return "", self._redactor.text(str(error))
        url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        if len(url) > self._room:
            return "", f"the page has room for only {MOST_BYTES // 1_000_000} MB of plots."
        self._room -= len(url)
        return url, ""

    def _read(self, path: Path) -> tuple[bytes, str]:
        with path.open("rb") as file:
            data = file.read(images.LARGEST_FILE + 1)
            if documents.is_pdf(data):
                count, data = documents.page_image(file, self.name(path), 1, images.LONGEST_SIDE)
                if count > 1:
                    raise ToolError(f"it is a document of {count:,} pages.")
            elif path.suffix.lower() == ".svg" and b"<svg" in data:  # in <img>, it is inert
                text = self._redactor.text(data[:MOST_BYTES].decode("latin-1"))
                return text.encode("latin-1"), "svg+xml"
        data, suffix, _ = images.fitted(data)
        return data, suffix[1:]
