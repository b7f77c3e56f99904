"""Answer questions about an agent's tasks, model and sandbox from its state."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from datetime import datetime

from agent.state import events as ev
from agent.state.attempt import Background, InJob, InTool, Job, Sleeping
from agent.state.model import AgentState, Call, Finding, Message, Request
from agent.state.options import ASSUMED_WINDOW, Options
from agent.state.task import Definition, Task, Tasks

# The tools that show the workspace itself, and not what was claimed of it.
INSPECTING = frozenset(
    "read_file list_files search_files view_image run_command check_command".split()
)
WRITING = ("write_file", "edit_file")
HELPING = ("repair", "delegate")  # these roles serve another task, and give no answer
DEFAULT_REVIEWS = 3  # the later ones follow only if the one before has added work
# Yields the journal's events, newest first. It may leave out records whose text fails the test.
Past = Callable[[Callable[[str], bool]], Iterator[ev.Event]]
_MARKS = ('"finding_stored"', '"finding_forgotten"', '"redone"', '"swept"', '"cycle_started"')
OWN_COMMANDS = "your own commands outside the sandbox"  # as a scope in `always_allowed`


def messages_of(state: AgentState, task_id: str | None) -> list[Message]:
    return [message for message in state.transcript if message.task_id == task_id]


def open_calls(state: AgentState, task_id: str | None) -> list[Call]:
    """Return the calls of the task's latest reply that have no result yet."""
    answered = set()
    for message in reversed(state.transcript):
        if message.task_id != task_id:
            continue
        if message.role != "tool":
            return [call for call in message.calls if call.id not in answered]
        answered.add(message.call_id)
    return []


def delegate_id(task: Task, call: Call) -> str:
    return f"{task.id}.{call.number}"


def delegate_of(state: AgentState, task: Task, call: Call) -> Task | None:
    found = state.tasks.get(delegate_id(task, call)) if call.name == "add_task" else None
    return found if found and found.is_delegate else None


def next_call(state: AgentState, task: Task, calls: Sequence[Call]) -> Call | None:
    """Pick the open call to act on, or return None while the first waits for its delegate.

    Calls are taken in order, except that delegations in a row all start before any is awaited.
    """
    for call in calls:
        if call.name != "add_task" or call.arguments.get("wait") not in (True, "true"):
            break
        if not delegate_of(state, task, call):
            return call
    awaited = delegate_of(state, task, calls[0])
    return None if awaited and not awaited.done else calls[0]


def awaits_a_delegate(state: AgentState, task: Task) -> bool:
    calls = open_calls(state, task.id) if task.id in state.tasks.graph.delegates else []
    return bool(calls) and next_call(state, task, calls) is None


def successful_calls(messages: Sequence[Message]) -> list[Call]:
    worked = {one.call_id for one in messages if one.role == "tool" and not one.failed}
    return [call for one in messages for call in one.calls if call.id in worked]


def to_retry(state: AgentState) -> tuple[str, ...]:
    """Return the failed tasks that block the plan, and have no repair under way."""
    tasks = state.tasks.values()
    in_repair = {task.repair_of for task in tasks if not task.done} - {None}
    failed = (task for task in tasks if task.blocks)
    return tuple(task.id for task in failed if (task.parent or task.id) not in in_repair)


def due_for_repair(state: AgentState) -> list[Task]:
    """Return the failed tasks to repair. An unread --tell lifts the limit, so that it is read."""
    recovery, max_repairs = state.recovery, state.options.repairs
    can_repair = has_a_real_model(state) and state.options.offers("edit_task")
    if not (max_repairs and can_repair and (recovery.repairs < max_repairs or state.unheard)):
        return []
    tasks = map(state.tasks.get, recovery.to_repair)
    return [task for task in tasks if task and task.can_be_repaired]


def to_retry_on_resume(state: AgentState) -> tuple[str, ...]:
    """Return the tasks to retry, but no command whose repair is about to read a --tell."""
    advised = {task.id for task in due_for_repair(state) if task.definition.run and state.unheard}
    failed = state.tasks.named(to_retry(state))
    return tuple(task.id for task in failed if (task.parent or task.id) not in advised)


def has_a_real_model(state: AgentState) -> bool:
    return bool(state.connection and state.connection.provider != "mock")


def has_a_server(state: AgentState) -> bool:
    return bool(state.connection and state.connection.provider not in ("mock", "scripted"))


def window_text(state: AgentState) -> str:
    """Say which context window applies, and where that figure comes from."""
    listed, learnt = state.connection and state.connection.window, state.quirks.window
    sources = (
        (state.options.context_tokens, "--context-tokens"),
        (state.quirks.reported_window, "as the server reports"),
        (listed, "as known for this model; --context-tokens changes it"),
        (ASSUMED_WINDOW, "assumed, unless the server reports one; --context-tokens sets it"),
    )
    tokens, source = next((tokens, source) for tokens, source in sources if tokens)
    less = f", though the server has taken only {learnt:,}" if learnt and learnt < tokens else ""
    return f"{tokens:,} tokens ({source}){less}"


def most_reviews(state: AgentState) -> int:
    """Return the limit on reviews. By default, only a goal that a model planned has any."""
    options = state.options
    if options.review is not None:
        return options.review
    can_look = options.offers(*INSPECTING.difference(options.without, ["check_command"]))
    return DEFAULT_REVIEWS if state.recovery.tasks and can_look and has_a_server(state) else 0


def has_a_workspace(state: AgentState) -> bool:
    """Return whether the model has a tool for its files. If not, it is not told of them."""
    return state.options.offers(*INSPECTING, *WRITING)


def is_planning(state: AgentState) -> bool:
    return state.goals_planned < len(state.goals)


def is_finished(state: AgentState) -> bool:
    return not is_planning(state) and state.tasks.count_done == len(state.tasks)


def gives_the_output(state: AgentState, task: Task) -> bool:
    """Return whether the task must give the typed result, since it is the last and is no repair."""
    if state.options.output_schema is None or task.repair_of:
        return False
    return state.tasks.count_done == len(state.tasks) - 1


def lacks_its_output(state: AgentState) -> bool:
    return state.options.output_schema is not None and state.recovery.output is None


def last_result(state: AgentState) -> str | None:
    tasks = state.tasks.named(reversed(state.tasks.graph.top_level))
    results = (task.result for task in tasks if task.definition.role not in HELPING)
    return next((result for result in results if result is not None), None)


def wake_at(state: AgentState) -> datetime | None:
    """Return the earliest of the times that the agent waits for. A deadline ends a wait."""
    waits = (task.wake_at for task in state.tasks.in_progress())
    times = list(filter(None, (*waits, state.cycle.next_at, state.quirks.not_before)))
    if times and (due := state.options.wind_up_at):
        return None if state.stop and state.stop.reason == "deadline" else min(*times, due)
    return min(times, default=None)


def tasks_for_a_model(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.values() if not (task.definition.run or task.done)]


def has_work_for_a_model(state: AgentState) -> bool:
    """Return whether the agent plans or has used a model, without reading its tasks."""
    return bool(state.connection) or is_planning(state)


def needs_a_model(state: AgentState) -> bool:
    """Return whether anything but commands is left to do, now or in later cycles."""
    if not state.options.every:
        return is_planning(state) or bool(tasks_for_a_model(state))
    has_a_goal_to_plan = state.plan_source is None or len(state.goals) > 1
    return has_a_goal_to_plan or any(not task.definition.run for task in state.tasks.values())


def unanswered(state: AgentState) -> list[Request]:
    return [request for request in state.requests if request.approved is None]


def live_jobs(state: AgentState, task: Task | None = None) -> list[Job]:
    """Return the jobs of one task, or of all, that may still run, background ones included."""
    tasks = [task] if task else state.tasks.in_progress()
    background = background_of(state, task) if task else state.background
    return [*(t.job for t in tasks if t.job), *(one.job for one in background if not one.ended)]


def may_have_acted(state: AgentState) -> bool:
    """Return whether the agent may have changed protected files since they were last checked."""
    if state.watched.unseen or any(not one.ended for one in state.background):
        return True
    has_crashed = state.stop is None
    return any(
        isinstance(task.phase, InJob | InTool) or (has_crashed and task.is_sweep)
        for task in state.tasks.in_progress()
    )


def is_a_model_acting(state: AgentState) -> bool:
    """Return whether a command or a tool call of a model is under way, or about to be."""
    has_a_call = any(open_calls(state, task.id) for task in state.tasks.in_progress())
    return has_a_call or any(job.by_model for job in live_jobs(state))


def background_of(state: AgentState, task: Task) -> list[Background]:
    """Return the background commands of the task's current attempt."""
    attempt = (task.id, task.turn) if task.status == "in_progress" else None
    return [one for one in state.background if (one.task_id, one.turn) == attempt]


def awaited_job(state: AgentState, task: Task) -> Job | None:
    """Return the task's own job, or the background job that check_command waits for."""
    if isinstance(sleep := task.phase, Sleeping):
        return next((one.job for one in state.background if one.job.name == sleep.job), None)
    return task.job


def unused_id(state: AgentState, offset: int = 0) -> str:
    """Return an id for the task `offset` places after the next new one."""
    name = f"task-{state.tasks.statuses(None).total() + 1 + offset}"
    while name in state.tasks:
        name += "b"
    return name


def unpaired(messages: Iterable[Message]) -> str | None:
    """Return the id of a result without its call, or of a call that was left without a result."""
    waiting: list[str | None] = []
    for message in messages:
        if message.role != "tool":
            if waiting:
                return waiting[0]
            waiting = [call.id for call in message.calls]
        elif message.call_id in waiting:
            waiting.remove(message.call_id)
        else:
            return str(message.call_id)
    return None


def calls_by_schema(state: AgentState) -> bool:
    style = state.options.tool_calls
    return style == "schema" or (style == "auto" and state.quirks.schema_calls)


def downstream(tasks: Tasks, names: Iterable[str], relisted: Container[str] = ()) -> dict[str, str]:
    """Return what depends on these tasks, each with the task through which it does.

    What depends on a sweep depends on each of its members. The sweep itself does not.
    The members of a sweep that is only to be `relisted` are not affected.
    """
    graph, queue = tasks.graph, list(names)
    found: dict[str, str] = {}
    followed, listed = set[str](), set[str]()
    for name in queue:
        whole, dependants = tasks.whole(tasks[name]), list[str]()
        if whole.id not in followed:
            followed.add(whole.id)
            dependants += whole.definition.before
            dependants += graph.followers.get(whole.id) or ()
            dependants += graph.added.get(whole.id) or ()
            dependants += [whole.definition.added_by or ""] if whole.is_delegate else []
        if name not in listed and (name not in relisted or name in found):
            listed.add(name)
            dependants += graph.members.get(name, ())
        for dependant in dependants:
            if dependant in tasks and dependant not in found:
                found[dependant] = whole.id
                queue.append(dependant)
    return found


def reset_with(
    tasks: Tasks, names: Sequence[str], relisted: Container[str] = (), unlisted: Sequence[str] = ()
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the tasks that redoing these resets, and those that it removes."""
    void = {*unlisted, *names, *downstream(tasks, names, relisted)}
    # A task that is redone adds its tasks anew, and one that has left the plan does not come back.
    added = {task.id for task in tasks.values() if task.definition.added_by in void}
    gone = {*added, *unlisted} | {name for name in void if tasks[name].revised == "removed"}
    gone |= {task.id for task in tasks.values() if task.parent in gone}
    begun = (task for task in tasks.values() if task.status != "pending" or task.result)
    reset = tuple(task.id for task in begun if task.id in void and task.id not in gone)
    return reset, tuple(name for name in tasks.ids if name in gone)


def withdrawn_with(state: AgentState, tasks: Set[str], past: Past) -> dict[str, Finding | None]:
    """Return these tasks' findings of this cycle, each with the one that it replaced, if any."""
    began = state.cycle.began_at
    withdrawn: dict[str, Finding | None] = {
        key: None
        for key, finding in state.findings.items()
        if finding.task_id in tasks and not (began and finding.at < began)
    }
    left_the_plan = (task.id for task in state.tasks.values() if task.revised == "removed")
    void, wanted = {*tasks, *left_the_plan}, set(withdrawn)
    events = past(lambda line: any(mark in line for mark in _MARKS))
    while wanted and (event := next(events, None)):
        match event:
            case ev.CycleStarted():  # ids are used again in each cycle
                void = set()
            case ev.Redone():
                void |= {*event.reset, *event.dropped}
            case ev.Swept():
                void |= set(event.changed)
            case ev.FindingForgotten(key=key):  # what it held before was found to be wrong
                wanted.discard(key)
            case ev.FindingStored(key=key) if key in wanted and event.task_id not in void:
                withdrawn[key] = event.finding
                wanted.remove(key)
    return withdrawn


def confines_the_model(options: Options, task: Definition) -> bool:
    """Return whether the commands that a model writes for this task run in the sandbox."""
    if (chosen := _chosen(options, task)) is not None:
        return chosen
    return options.default_sandbox == "on" and (task.executor or options.executor) == "local"


def confines_the_check(options: Options, task: Definition, check: str) -> bool:
    """Return whether --check runs in the sandbox, whichever task it runs with."""
    chosen = _chosen(options, None if is_goals_check(options, task, check) else task)
    return options.default_sandbox == "on" if chosen is None else chosen


def confines_the_run(options: Options, task: Definition) -> bool:
    """Return whether the task's own command runs in the sandbox, as a person's need not."""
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
    is_waived = options.approves_commands or _chosen(options, task) is not None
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
