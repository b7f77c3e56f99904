"""The files that checks depend on, as they were accepted, and what the agent has done to them."""

from dataclasses import dataclass, field

from agent.errors import Pause
from agent.state.base import Frozen
from agent.state.clean import one_line
from agent.state.words import some_of


@dataclass(frozen=True, kw_only=True, slots=True)
class ScriptChange(Frozen):
    path: str
    check: str  # that runs it
    task_id: str | None  # that was at work when the change was first seen
    by_model: bool = True  # or else only the person's own commands were at work
    was: str | None = None  # its digest before

    @property
    def warning(self) -> str:
        when = f"during task {self.task_id}" if self.task_id else "while the agent was at work"
        advice = "" if self.path.startswith("/") else f" --protect {self.path} prevents that."
        return (
            f"{self.path} was changed {when}, and the check `{one_line(self.check, 80)}` depends "
            f"on it. See that the check still tests what you want.{advice}"
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Watched(Frozen):
    """Digests are by path. That of a file that is gone is empty, or left out."""

    patterns: tuple[str, ...] = ()  # of --protect
    protected: dict[str, str] = field(default_factory=dict)
    follows_links: bool = False  # `protected` covers linked subfolders, as format 2's did not
    changed: dict[str, str] = field(default_factory=dict)  # those of them that differ now
    changed_files: str = ""  # their names; in `changed`, one digest may cover a folder
    scripts: dict[str, str] = field(default_factory=dict)  # unprotected ones, as last seen
    script_changes: tuple[ScriptChange, ...] = ()
    unseen: bool = False  # a task was reset before its last command's work was looked at

    @property
    def warnings(self) -> list[str]:
        return [one.warning for one in self.script_changes]

    def is_a_script_restored_in(self, now: "Watched") -> bool:
        """Return whether the person has put back a check's script that the agent had changed."""
        paths = (one.path for one in self.script_changes if one not in now.script_changes)
        return any(now.scripts.get(path) not in (None, self.scripts.get(path)) for path in paths)

    @property
    def pause(self) -> Pause | None:
        if not self.changed:
            return None
        return Pause(
            "protected",
            f"Protected, and changed while the agent was at work: "
            f"{self.changed_files or some_of(self.changed)}. No check counts until you put that "
            "right, by hand or with --undo, or resume with --accept-changes.",
        )
