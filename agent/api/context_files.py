"""Read the workspace's AGENTS.md and skills. A fault in one is a warning: nobody named the file."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from agent.errors import UsageError
from agent.fs import read_text
from agent.state.clean import one_line
from agent.state.context_files import AGENTS_FILE, SKILL_FILE, SKILLS_FOLDER, ContextFiles, Skill

MOST_BYTES, MOST_SKILLS = 100_000, 200
LONGEST_NAME, LONGEST_DESCRIPTION = 64, 1024  # as the Agent Skills specification has them
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_UNQUOTED = re.compile(r"""^([\w-]+):[ \t]+(?=[^\s"'|>#])""", re.MULTILINE)

Warn = Callable[[str], None]


def read_context_files(root: Path, warn: Warn) -> ContextFiles:
    try:
        instructions = _text(root, root / AGENTS_FILE).strip()
    except ValueError as error:
        warn(f"{AGENTS_FILE} is left out: {error}.")
        instructions = ""
    return ContextFiles(instructions=instructions, skills=tuple(_skills(root, warn)))


def _skills(root: Path, warn: Warn) -> Iterator[Skill]:
    paths = sorted((root / SKILLS_FOLDER).glob(f"*/{SKILL_FILE}"))
    for folder in sorted({*(root / SKILLS_FOLDER).glob("[!.]*/")} - {one.parent for one in paths}):
        warn(f"{folder.relative_to(root)} is left out: it has no {SKILL_FILE}.")
    if len(paths) > MOST_SKILLS:
        warn(f"Only the first {MOST_SKILLS} of the {len(paths):,} skills are listed.")
    for path in paths[:MOST_SKILLS]:
        shown = str(path.relative_to(root))
        try:
            fields = _front_matter(_text(root, path))
        except ValueError as error:
            warn(f"{shown} is left out: {error}.")
            continue
        if len(description := fields["description"]) > LONGEST_DESCRIPTION:
            warn(f"The description in {shown} is cut to {LONGEST_DESCRIPTION:,} characters.")
        name = one_line(fields.get("name") or path.parent.name, LONGEST_NAME)
        yield Skill(name=name, description=one_line(description, LONGEST_DESCRIPTION), path=shown)


def _text(root: Path, path: Path) -> str:
    """Empty if there is no such file."""
    try:
        if not (path.is_symlink() or path.exists()):
            return ""
        target = path.resolve(strict=True)
        if not target.is_relative_to(root) or target.name.startswith(".env"):
            raise ValueError("it is a link to a file that the agent may not read")
        if not target.is_file():
            raise ValueError("it is not a regular file")
        return "\n".join(read_text(target, MOST_BYTES).splitlines())
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    except (OSError, RuntimeError) as error:  # the latter is for a loop of links
        raise ValueError(f"it cannot be read ({getattr(error, 'strerror', error)})") from None


def _front_matter(text: str) -> dict[str, str]:
    if not (found := _FRONT_MATTER.match(text)):
        raise ValueError("it does not begin with front matter between two lines of ---")
    # People write `: ` and ` #` in unquoted values, so each is read as a block of text.
    try:
        fields = yaml.load(_UNQUOTED.sub(r"\1: >-\n ", found[1]), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = getattr(error, "problem", "it cannot be parsed")
        raise ValueError(f"its front matter is not YAML ({problem})") from None
    pairs = fields.items() if isinstance(fields, dict) else ()
    texts = {key: " ".join(value.split()) for key, value in pairs if isinstance(value, str)}
    if not texts.get("description"):
        raise ValueError("its front matter has no description")
    return texts
