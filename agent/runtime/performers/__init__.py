"""Performers carry out actions. Each has one effect, and hands its result to a decision.

A performer is a function of the `RunContext`. Those in `steps` ask the model, those in `tools` call
its tools, those in `commands` run jobs, and those in `tasks` read or write plain files.
"""

from collections.abc import Mapping

from agent.jobs.runner import JobRunner
from agent.llm.interface import Backends
from agent.runtime.event_log import EventLog
from agent.runtime.performers.model import RunModel
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.performers.sources import PromptSources
from agent.runtime.setup import Setup, sandbox_of, workspace_of
from agent.runtime.waiting import InboxReader, Waiter
from agent.state.model import AgentState
from agent.state.stopping import StopRequest
from agent.tools.context import Outputs
from agent.tools.declare import Tool


class RunContext:
    def __init__(
        self,
        log: EventLog,
        setup: Setup,
        tools: Mapping[str, Tool],
        backends: Backends,
        stop: StopRequest,
    ) -> None:
        self.log, self.setup, self.tools, self.stop = log, setup, tools, stop
        self.paths, self.clock = log.writer.paths, backends.clock
        self.waiter = Waiter(log, stop, self.clock, no_wait=setup.given.no_wait)
        self.inbox = InboxReader(log, stop)
        self.workspace = workspace_of(setup)
        self.outputs = Outputs(self.paths.folder, backends.disk, log.redactor)
        self.protection = Protection(log, setup)
        self.snapshots = Snapshots(log, stop)
        self.model = RunModel(log, self.waiter, setup, backends)
        self.sources = PromptSources(log, setup, self.workspace, self.clock)
        self.jobs = JobRunner(
            self.paths.folder,
            self.workspace.root,
            sandbox_of(setup),
            backends.disk,
            log.redactor,
            setup.retry_seconds,
            log.notice,
            _own_keys(log.state),
            self.clock,
            setup.given.settings.variables,
            setup.options.branch,
        )

    @property
    def state(self) -> AgentState:
        return self.log.state


def _own_keys(state: AgentState) -> list[str]:
    """List the variables that commands would inherit, but that hold this agent's own keys."""
    models = (state.connection, state.options.summary_model, *state.options.fallback_models)
    keys = ["TEMPORAL_API_KEY", "TEMPORAL_TLS_CLIENT_KEY_DATA"] if state.options.temporal else []
    if any(one and one.provider == "anthropic" for one in models):
        keys.append("ANTHROPIC_API_KEY")
    return keys
