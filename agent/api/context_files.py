"""Read the workspace's AGENTS.md files and skills. A fault in one is only a warning."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import yaml

from agent.common.errors import UsageError
from agent.common.fs import folders_from_checkout, read_text
from agent.common.settings import is_env_file
from agent.common.text import one_line, sections, some_of
from agent.state.model import AGENTS_FILE, SKILL_FILE, SKILLS_FOLDERS, ContextFiles, Skill
from agent.workspace.hiding import Hiding
from agent.workspace.walk import walk

MOST_CONTEXT_BYTES = 100_000
MOST_SKILLS = 200
MOST_NESTED = 50
MOST_ENTRIES = 20_000  # that a search reads
LONGEST_NAME = 64  # this and the next are from the Agent Skills specification
LONGEST_DESCRIPTION = 1024
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(?!//)""", re.MULTILINE)
Warn = Callable[[str], None]


def read_context_files(
    root: Path, nested: tuple[str, ...] | None, hiding: Hiding, warn: Warn
) -> ContextFiles:
    """Read AGENTS.md and the skills, and warn of faults. Search for `nested` if it is None."""
    folders, texts = folders_from_checkout(root), {}
    for folder in folders:
        name = os.path.relpath(folder / AGENTS_FILE, root)
        try:
            if text := _text(folders[0], folder / AGENTS_FILE, root, hiding).strip():
                texts[name] = text
        except ValueError as error:
            warn(f"{name} is left out: {error}.")
    if texts.keys() - {AGENTS_FILE}:
        texts = {name: f"From {name}:\n{text}" for name, text in texts.items()}
    found = {path for folder in folders for path in folder.glob(".*/skills")}
    read = {os.path.realpath(root / name) for name in SKILLS_FOLDERS}
    if others := [os.path.relpath(one, root) for one in found if os.path.realpath(one) not in read]:
        warn(f"Skills in {some_of(sorted(others))} are left out: copy them to {SKILLS_FOLDERS[0]}.")
    nested = _nested(root, warn) if nested is None else nested
    return ContextFiles(
        instructions=sections(*texts.values()),
        sources=tuple(texts),
        nested=tuple(name for name in nested if not hiding.covers(root / name)),
        skills=_skills(root, hiding, warn),
    )


def _nested(root: Path, warn: Warn) -> tuple[str, ...]:
    paths, is_whole = [], True
    for folder in walk(root, max_entries=MOST_ENTRIES):
        below = () if folder.is_environment else folder.folders
        folder.folders = [one for one in below if not one.name.startswith(".")]
        is_whole &= folder.is_whole
        if folder.path and any(one.name == AGENTS_FILE for one in folder.files):
            paths.append(folder.path + AGENTS_FILE)
    if len(paths) > MOST_NESTED or (not is_whole and (paths or (root / AGENTS_FILE).exists())):
        warn(f"The workspace is large, so an {AGENTS_FILE} deep in it may be left out.")
    return tuple(paths[:MOST_NESTED])


def _skills(root: Path, hiding: Hiding, warn: Warn) -> tuple[Skill, ...]:
    paths, skills = list(_skill_files(root, warn)), dict[tuple[str, str], Skill]()
    for path in paths:
        try:
            text = _text(root, root / path, root, hiding)
            if (key := (Path(path).parent.name, text)) not in skills:  # not a copy for another tool
                skills[key] = _skill(path, text, warn)
        except ValueError as error:
            warn(f"{path} is left out: {error}.")
    if len(skills) > MOST_SKILLS:
        warn(f"Only the first {MOST_SKILLS} of the {len(skills):,} skills are listed.")
    return tuple(skills.values())[:MOST_SKILLS]


def _skill_files(root: Path, warn: Warn) -> Iterator[str]:
    """Yield the file of each skill, whose folder may be in a group of them."""
    for top in filter(lambda name: os.path.lexists(root / name), SKILLS_FOLDERS):
        for folder in walk(root, top, follow_links=True, max_entries=MOST_ENTRIES):
            names = [one.name for one in folder.files if not one.name.startswith((".", "README"))]
            if own := [name for name in names if name.lower() == SKILL_FILE.lower()]:
                folder.folders = folder.folders if folder.path == f"{top}/" else []
                yield folder.path + own[0]
            elif names or folder.error:
                warn(f"{folder.path}{some_of(names)} is left out: a skill is NAME/{SKILL_FILE}.")


def _skill(path: str, text: str, warn: Warn) -> Skill:
    """Describe a skill as Claude Code does, for which every field is optional."""
    front = _FRONT_MATTER.match(text)
    fields, body = (_fields(front[1]), text[front.end() :]) if front else ({}, text)
    if re.match(r"(?i)(true|yes|on|1)\b", fields.get("disable-model-invocation", "")):
        raise ValueError("it is for a person to invoke. To use it, name that file in the goal")
    if not front and text.lstrip().startswith("---"):
        raise ValueError("its front matter does not end with a line of ---")
    opening = re.sub(r"(?m)^#.*", "", body).strip().partition("\n\n")[0]
    description = sections(fields.get("description") or opening, fields.get("when_to_use"))
    if not description:
        raise ValueError("it has no description")
    if len(description) > LONGEST_DESCRIPTION:
        warn(f"The description in {path} is cut to {LONGEST_DESCRIPTION:,} characters.")
    name = one_line(fields.get("name") or Path(path).parent.name, LONGEST_NAME)
    return Skill(name=name, description=one_line(description, LONGEST_DESCRIPTION), path=path)


def _fields(front_matter: str) -> dict[str, str]:
    """Read each field alone, and as text unless it is quoted: much front matter is not YAML."""
    _, *parts = _KEY.split(re.sub(r"(?m)^#.*", "", dedent(front_matter)))
    fields = dict(zip(parts[::2], parts[1::2], strict=True))
    for key, value in fields.items():
        if value.lstrip().startswith(('"', "'", "|", ">")):
            with suppress(yaml.YAMLError):
                read = yaml.load(value, yaml.BaseLoader)
                fields[key] = read if isinstance(read, str) else value
    return {key: " ".join(value.split()) for key, value in fields.items()}


def _text(top: Path, path: Path, root: Path, hiding: Hiding) -> str:
    """Read a context file, which must lie under `top`, or return "" if there is none."""
    try:
        if not (path.is_symlink() or path.exists()):
            return ""
        target = path.resolve(strict=True)
        if hiding.covers(path) or hiding.covers(target):
            raise ValueError("--hide covers it")
        is_above = not path.is_relative_to(root)
        if not target.is_relative_to(top if is_above else root) or is_env_file(target.name):
            raise ValueError("it is a link to a file that the agent may not read")
        if is_above and path.lstat().st_uid not in (os.getuid(), root.stat().st_uid):
            raise ValueError("it belongs to another user")  # as anybody can write one in /tmp
        if not target.is_file():
            raise ValueError("it is not a regular file")
        return "\n".join(read_text(target, MOST_CONTEXT_BYTES).splitlines())
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    except (OSError, RuntimeError) as error:  # the latter is for a loop of links
        raise ValueError(f"it cannot be read ({getattr(error, 'strerror', error)})") from None
