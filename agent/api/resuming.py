"""Which agent `--resume` means."""

from pathlib import Path

from agent.api.config import Config
from agent.api.outcome import Outcome
from agent.errors import Pause, UsageError
from agent.memory.names import user_name
from agent.mirror.listing import summaries
from agent.store import catalog
from agent.store.layout import Home


def which_to_resume(part: str | bool, given: Config) -> str | Outcome:
    """Return the agent's id, or the outcome that says why none is resumed."""
    dir, mirror, user = given.dir, given.options.get("mirror"), given.user
    if isinstance(part, str) and not mirror:
        return catalog.find_by_part(dir, part, user_name(user)).id
    try:
        agents = summaries(given.settings, dir, mirror)
    except (Pause, UsageError) as error:  # a local copy can go on without the mirror
        agents = catalog.summaries(dir)
        if not _is_here(part, [one.id for one in agents], dir, mirror):
            if isinstance(error, UsageError):
                raise
            return Outcome("paused", error.reason, str(error), error.exit_code)
    if isinstance(part, str):
        users = {one.id: one.user for one in agents}
        return catalog.choose(users, part, f"{dir} or the mirror", user_name(user))
    if not (agents := catalog.of_user(agents, name := None if user is None else user_name(user))):
        whose = f" of {name}" if name else ""
        return Outcome("completed", "nothing", f"There is no agent{whose} in {dir}.", 0)
    others = [f"{one.id} ({one.status})" for one in agents[1:] if one.status != "completed"]
    if agents[0].status == "completed" and others:
        detail = (
            f"The latest agent, {agents[0].id}, is complete. These are not: "
            f"{', '.join(others)}. Name one with --resume ID."
        )
        return Outcome("paused", "choice", detail, 3)
    return agents[0].id


def _is_here(part: str | bool, names: list[str], dir: Path, mirror: str | None) -> bool:
    if isinstance(part, str):
        return any(catalog.is_short_for(part, name) for name in names)
    return bool(names) and catalog.must_load(Home(dir, names[0])).state.options.mirror == mirror
