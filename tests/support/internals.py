"""Where the tests find what is not public, so that moving code changes this file alone.

A module is imported only when a test asks for one of its names.
"""

import pkgutil

PLACES = {
    "api": ("callbacks", "steering", "temporal_worker"),
    "api.worker_runs": ("Quarantine", "SUSPECT_CRASHES"),
    "cli.actions": ("ACTIONS",),
    "cli.dispatch": ("OPTIONS", "flag", "help_of", "parse"),
    "common": ("secret_shapes", "threads"),
    "common.fs": ("Disk", "naming"),
    "common.hosts": ("is_listed", "is_local", "parse_host"),
    "common.network": ("Proxies",),
    "common.output": ("last_lines", "new_output"),
    "common.redaction": ("Redactor",),
    "common.settings": ("config_file",),
    "common.threads": ("Clock",),
    "jobs": ("bubblewrap", "sandbox"),
    "jobs.local": ("SERVER", "SUPERVISOR"),
    "jobs.runner": ("JobRunner",),
    "jobs.shell": ("as_typed", "check_template", "is_allowed", "with_item"),
    "llm": ("openai_client",),
    "llm.interface": ("Backends", "ImagesRejectedError", "RawCall", "Reply", "Traits"),
    "llm.providers": ("ollama_url",),
    "llm.schemas": ("external", "portable_tools"),
    "memory.chat": ("OpenTurn",),
    "runtime": ("actions", "event_log", "loop", "prompts"),
    "runtime.decisions": ("next_action",),
    "runtime.decisions.goals": ("next_agent_action",),
    "runtime.event_log": ("EventLog",),
    "state": ("events", "model"),
    "state.apply": ("apply", "replay"),
    "state.attempt": ("Ending", "Evidence", "Job"),
    "state.base": ("Frozen",),
    "state.events": ("Journaled",),
    "state.model": ("AgentState", "Call", "Identity", "Message", "Request", "Usage"),
    "state.options": (
        "Connection",
        "EVERY_ACTION",
        "NOT_STORED",
        "Options",
        "Quirks",
        "RUNS",
        "STORED",
    ),
    "state.readiness": ("Scheduler", "Wait", "readiness", "wait_of"),
    "state.stopping": ("StopRequest",),
    "state.task": ("Definition", "Task", "Tasks"),
    "store": ("bucket", "checkpoint", "journal", "mirror", "ownership"),
    "store.bucket": ("Bucket", "UnreachableError"),
    "store.checkpoint": ("Problems", "for_new_agent", "load"),
    "store.inbox": ("Inbox", "read_backoff"),
    "store.journal": ("ORIGIN", "Walk", "decode"),
    "store.layout": ("AgentPaths",),
    "store.lease": ("Lease", "holder_of"),
    "store.mirror_files": ("RemoteInbox",),
    "store.writer": ("Writer",),
    "tools": ("file_listing", "file_search", "file_text", "mcp_client", "toolbox", "web"),
    "tools.declare": ("Tool",),
    "tools.mcp_client": ("for_model",),
    "tools.user_files": ("MOST_IDLE",),
    "workspace": ("authors", "protection"),
    "workspace.history": ("BLOCK",),
}
PATHS = {name: f"{place}.{name}" for place, names in PLACES.items() for name in names}
PATHS |= {
    "api_agent": "api.agent",
    "hosts": "common.hosts",
    "common_fs": "common.fs",
    "jobs_local": "jobs.local",
    "performers_commands": "runtime.performers.commands",
    "workspace_compare": "workspace.compare",
}


def __getattr__(name):
    if name not in PATHS:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"agent.{PATHS[name]}")
