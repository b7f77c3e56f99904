"""Which commands run in the sandbox, and which of the others need approval for that reason."""

from agent.state.model import AgentState
from agent.state.options import Options
from agent.state.task import Definition

OWN_COMMANDS = "your own commands outside the sandbox"  # as a scope in `always_allowed`


def confines_the_model(options: Options, task: Definition) -> bool:
    """Return whether the commands that a model writes for this task run in the sandbox."""
    if (chosen := _chosen(options, task)) is not None:
        return chosen
    return options.default_sandbox == "on" and (task.executor or options.executor) == "local"


def confines_the_check(options: Options, task: Definition, check: str) -> bool:
    """The goal's check follows the agent's setting, whichever task it runs with."""
    chosen = _chosen(options, None if is_goals_check(options, task, check) else task)
    return options.default_sandbox == "on" if chosen is None else chosen


def confines_the_run(options: Options, task: Definition) -> bool:
    """Whether the task's own command runs in the sandbox. By default, a person's does not."""
    if task.source == "model" or is_check_task(options, task):
        return confines_the_model(options, task)
    return bool(_chosen(options, task))


def is_check_task(options: Options, task: Definition) -> bool:
    """Return whether the task was added only to run --check."""
    return task.source == "person" and task.run is not None and task.run == options.check


def is_goals_check(options: Options, task: Definition, check: str) -> bool:
    """Return whether a check that runs with this task is --check, and not the task's own."""
    return check == options.check != task.check


def guards_own_commands(state: AgentState, task: Definition | None) -> bool:
    """Return whether a person's unconfined command needs approval once a model has changed code."""
    options = state.options
    is_waived = options.yes or _chosen(options, task) is not None
    return not (
        is_waived or options.default_sandbox == "off" or OWN_COMMANDS in state.always_allowed
    )


def guarded_commands(state: AgentState) -> list[str]:
    """Return the person's commands still to run that need approval if a model changes code."""
    options, commands = state.options, []
    lacks_sandbox = options.default_sandbox == "unavailable"
    for task in state.tasks.named(state.tasks.graph.top_level):
        defined = task.latest
        if (task.done and not options.every) or not guards_own_commands(state, defined):
            continue
        if defined.run and defined.source != "model" and not confines_the_run(options, defined):
            commands.append(defined.run)
        if defined.check and lacks_sandbox:
            commands.append(defined.check)
    if options.check and lacks_sandbox and guards_own_commands(state, None):
        commands.append(options.check)
    return commands


def _chosen(options: Options, task: Definition | None) -> bool | None:
    return options.sandbox if task is None or task.sandbox is None else task.sandbox
