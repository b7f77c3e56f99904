"""The agents here and in a mirror, as one list."""

from concurrent.futures import ThreadPoolExecutor

from agent.fs import PathLike
from agent.mirror.bucket import Bucket, mirror_url, must_reach
from agent.mirror.manifest import Manifest, Remote
from agent.settings import Settings
from agent.state.model import AgentState
from agent.store import catalog
from agent.store.layout import is_id


def summaries(
    settings: Settings, dir: PathLike | None, mirror: PathLike | None
) -> list[catalog.Summary]:
    """Newest first. Of an agent that is in both places, the later state."""
    local = catalog.summaries(settings.folder(dir))
    if mirror is None or (url := mirror_url(mirror)) == "off":
        return local
    bucket = Bucket(url, settings.variables)
    with must_reach(url), ThreadPoolExecutor(16) as pool:
        remotes = [Remote(bucket, name) for name in bucket.folders() if is_id(name)]
        mirrored = [one.manifest.listed for one in pool.map(Remote.latest, remotes) if one.manifest]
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
