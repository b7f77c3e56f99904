"""What the workspace itself tells the model: AGENTS.md, and skills."""

from dataclasses import dataclass

from agent.state.base import Frozen

AGENTS_FILE, SKILLS_FOLDER, SKILL_FILE = "AGENTS.md", ".agents/skills", "SKILL.md"


@dataclass(frozen=True, kw_only=True, slots=True)
class Skill(Frozen):
    name: str
    description: str
    path: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ContextFiles(Frozen):
    instructions: str = ""  # the text of AGENTS.md
    skills: tuple[Skill, ...] = ()
