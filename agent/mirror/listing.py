"""The agents here and in a mirror, as one list."""

from agent.fs import PathLike
from agent.mirror.bucket import Bucket, mirror_url, must_reach
from agent.mirror.manifest import Manifest, Remote, for_each_agent
from agent.settings import Settings
from agent.state.model import AgentState
from agent.store import catalog


def summaries(
    settings: Settings, dir: PathLike | None, mirror: PathLike | None
) -> list[catalog.Summary]:
    """List the agents, newest first. One that is in both places shows its later state."""
    local = catalog.summaries(settings.folder(dir))
    if mirror is None or (url := mirror_url(mirror)) == "off":
        return local
    with must_reach(url):
        found = for_each_agent(Bucket(url, settings.variables), Remote.latest)
    mirrored = [manifest.listed for _, manifest in found.values() if manifest]
    oldest_first = sorted([*mirrored, *local], key=lambda one: one.updated_at)
    latest = {one.id: one for one in oldest_first}
    return sorted(latest.values(), key=lambda one: one.updated_at, reverse=True)


def latest_manifest(settings: Settings, url: str, id: str) -> Manifest | None:
    with must_reach(url):
        return Remote(Bucket(url, settings.variables), id).latest().manifest


def has_gone_on(settings: Settings, state: AgentState) -> bool:
    """Whether Temporal has run it on another machine since this copy was written."""
    if not (state.options.temporal and (url := state.options.mirror)):
        return False
    manifest = latest_manifest(settings, url, state.identity.id)
    return bool(manifest and (manifest.is_held or manifest.summary.updated_at > state.updated_at))
