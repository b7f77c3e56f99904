"""Decide what needs the user's approval, and what runs in the sandbox instead.

Each `to_` function returns the request for approval, or None if none is needed.
"""

import re
from dataclasses import replace

from agent.common.hosts import host_of, is_listed, is_localhost, to_list
from agent.common.text import as_text, counted, some_of
from agent.jobs.shell import as_typed, is_allowed, scope_of
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state import queries
from agent.state.attempt import Exit, Job
from agent.state.model import AgentState, Call, Request, RequestKind
from agent.state.queries import OWN_COMMANDS, confines_the_model
from agent.state.revision import item_text
from agent.state.task import Task
from agent.tools.declare import Tool
from agent.tools.toolbox import run_command
from agent.tools.web import fetch_url

MOST_CRASHES = 3  # in one call or command, after which it is not repeated unasked
IF_DENIED = "Denying holds up the task and its dependants; --skip goes on without it."
_FILES = re.compile(r"read-only file ?system|readonly database|device or resource busy", re.I)
_NETWORK = re.compile(
    r"network is unreachable|name resolution|resolve host|name or service not known|ENETUNREACH"
    r"|connection refused|ECONNREFUSED|EAI_AGAIN|(failed|unable|n't|not) (to )?connect",
    re.I,
)
_DENIED = re.compile(r"permission denied|operation not permitted|no such process", re.I)
# Commands that fail with no message, or as if a hidden file had never been there.
_ONLINE = re.compile(r"\b(curl|wget|nc|ssh|scp|ping|(pip3?|npm|conda) install)\b|://")
_HIDDEN = re.compile(r"\bcheckpoints\b|/tmp/|\.(ssh|aws|netrc|kube|docker)\b|\bs(batch|run)\b")
_ENV_FILE = re.compile(r"(?<!\w)\.env\b")  # it reads as empty, so nothing need fail


def request(
    kind: RequestKind,
    task: Task | None,
    question: str,
    subject: str = "",
    *,
    call: Call | None = None,
    scope: str | None = None,
    batch: str | None = None,
    sandbox_would_do: bool = False,
) -> Request:
    """Make a request, which gets its number from `request_events`."""
    return Request(
        number=0,
        kind=kind,
        task_id=task.id if task else None,
        question=f"{question}\n{subject}" if subject else question,
        subject=subject,
        call_id=call.id if call else None,
        tool=call.name if call else None,
        arguments=call.arguments if call else None,
        scope=scope,
        batch=batch,
        sandbox_would_do=sandbox_would_do,
    )


def request_events(state: AgentState, *requests: Request | None) -> list[ev.ApprovalAsked]:
    numbered = enumerate(filter(None, requests), state.requests_made + 1)
    return [ev.ApprovalAsked(request=replace(one, number=number)) for number, one in numbered]


def to_call(state: AgentState, task: Task, call: Call, tool: Tool | None) -> Request | None:
    repeats = bool(tool and not tool.repeatable and _would_repeat(state, task, call))
    is_waived = state.options.approves_commands if call.name == "run_command" else state.options.yes
    hosts = _new_hosts(state, task, call, tool) if tool and not state.options.yes else ()
    if not (tool and (repeats or ((tool.approval or hosts) and not is_waived))):
        return None
    if any(one.call_id == call.id for one in state.requests):
        return None
    if call.fault or not (call.stored or tool.accepts(call.arguments)):
        return None  # a call with bad arguments will not run
    whole = f" (shortened; all of it is in {call.stored})" if call.stored else ""
    if hosts:
        question = f"Let the agent reach {', '.join(hosts)}, now and for the rest of its life?"
        subject = (
            as_text(call.arguments["url" if tool.function is fetch_url else "command"]) + whole
        )
        return replace(request("call", task, question, subject, call=call), hosts=hosts)
    if call.name == "run_command" and not call.stored:
        command = as_text(call.arguments["command"])
        outside = tool.validate(call.arguments)["outside"]
        return _to_run(state, task, command, call, outside=outside)
    if call.name in state.always_allowed and not repeats:
        return None
    subject = f"{call.name}({as_text(call.arguments)}){whole}"
    if repeats:
        question = (
            f"Task {task.id} is being done over. {call.name} was called before, and that "
            "tool is not declared repeatable. Call it again?"
        )
        scope = _scope_of_recalls(task, call)
        return request("call", task, question, subject, call=call, scope=scope)
    return request("call", task, "Call this tool?", subject, call=call, scope=call.name)


def hosts_to_grant(
    state: AgentState, task: Task, call: Call, tool: Tool, approved: Request | None
) -> tuple[str, ...]:
    """Return the hosts that a call is the first to need, and that its approval or --yes covers."""
    shown = approved.hosts if approved else ()
    new = _new_hosts(state, task, call, tool)
    return tuple(host for host in new if state.options.yes or host in shown)


def to_start(state: AgentState, task: Task) -> Request | None:
    defined = task.definition
    if task.is_sweep or (task.parent and not task.denied):  # a sweep asks once it knows its size
        return None
    if task.denied or (defined.approval and not state.options.yes):
        question = "Run this command?" if defined.run else "Start this task?"
        if task.denied:
            question = f"You denied {task.id}. It starts from the beginning. {question}"
        subject = defined.run or defined.description
        return request("command", task, question, subject, batch=task.parent)
    if defined.run and defined.source == "model":
        return _to_run(state, task, defined.run)
    return None


def to_start_members(state: AgentState, sweep: Task, members: list[Task]) -> Request | None:
    defined, scope = sweep.definition, None
    always_asks = sweep.denied or (defined.approval and not state.options.yes)
    if not always_asks:
        if state.options.approves_commands or not (defined.run and defined.source == "model"):
            return None
        if confines_the_model(state.options, defined):
            return None
        # No pattern or scope covers a command that has no simple form.
        commands = (as_typed(defined.run, one.definition.item) for one in members)
        refused = [one for one in commands if one is None or not _is_permitted(state, one)]
        if not refused:
            return None
        if refused[0] is not None and scope_of(refused[0]) == scope_of(defined.run):
            scope = None if state.options.hide else scope_of(defined.run)
    question = f"Run {counted(len(members), 'command' if defined.run else 'task')} for {sweep.id}?"
    items = some_of(item_text(one.definition.item) for one in members)
    subject = f"{defined.run or defined.description}\nfor each of: {items}"
    would_do = not always_asks and defined.sandbox is None
    return request("command", sweep, question, subject, scope=scope, sandbox_would_do=would_do)


def to_repeat(state: AgentState, task: Task) -> Request | None:
    """Ask before a further attempt at a `once` command that has run, or may have."""
    if task.needs_rerun_approval:
        question = (
            f"Task {task.id} has run, and the model wants it redone. {IF_DENIED} Run it again?"
        )
        return request("rerun", task, question, task.definition.run or "", batch=task.parent)
    scope = scope_of_repeats(task.parent, "again")
    is_unsafe = (task.definition.once or task.denied) and task.outcome_unknown
    if not is_unsafe or scope in state.always_allowed:
        return None
    question = (
        f"Task {task.id} was cut off in {task.outcome_unknown[-1]}: outcome unknown. "
        f"{IF_DENIED} Run it again?"
    )
    command = task.definition.run or ""
    return request("rerun", task, question, command, scope=scope, batch=task.parent)


def to_run_own(task: Task, command: str, changed: list[str]) -> Request:
    question = (
        f"Code has changed since the model began to work: {some_of(changed)}. Your own command "
        "may run it, outside any sandbox. Run this, and from now on your other commands?"
    )
    return request("own_command", task, question, command, scope=OWN_COMMANDS, batch=task.parent)


def to_run_own_later(state: AgentState) -> Request | None:
    """Ask at the start, since the person may be gone when one of their commands is due."""
    if not (queries.needs_a_model(state) and (commands := queries.guarded_commands(state))):
        return None
    question = (
        "Your own commands run outside any sandbox, and may run code that the model writes. "
        "If you say no, the run pauses to ask once that is about to happen. Allow it?"
    )
    return request("own_command", None, question, some_of(commands, 5, 200), scope=OWN_COMMANDS)


def no_longer_needed(state: AgentState) -> list[ev.Event]:
    """Withdraw the requests that would not have been made with this run's options."""

    def is_needless(request: Request) -> bool:
        if not (task := state.tasks.get(request.task_id)):
            return False
        if request.kind == "own_command":
            return not queries.guards_own_commands(state, task.latest)
        return request.sandbox_would_do and confines_the_model(state.options, task.definition)

    return [
        ev.AnswerUsed(number=one.number) for one in queries.unanswered(state) if is_needless(one)
    ]


def scope_of_repeats(sweep: str | None, when: str) -> str | None:
    return sweep and f"running the commands of {sweep} {when}"


def is_confined(state: AgentState, task: Task, job: Job) -> bool:
    options, defined = state.options, task.definition
    if not job.by_model and task.attempt and task.attempt.ending:
        return queries.confines_the_check(options, defined, job.command)
    if not defined.run:
        return confines_the_model(options, defined) and not job.outside
    # A model's command that the sandbox let start without approval stays in it.
    attempt = state.tasks.whole(task).attempt
    began_in_it = bool(job.by_model and attempt and attempt.sandboxed)
    return (began_in_it and not options.approves_commands) or queries.confines_the_run(
        options, defined
    )


def guards_originals(state: AgentState, job: Job) -> bool:
    """Return whether the job may only read the person's files that the history cannot restore."""
    options = state.options
    return job.sandboxed and job.by_model and options.sandbox is None and options.history


def with_sandbox_note(state: AgentState, job: Job, exit: Exit | None, output: str) -> str:
    """Add a note to the output if the sandbox is the likely cause of a failure."""
    if not job.sandboxed:
        return output
    has_failed = bool(exit and exit.ended == "exited" and not exit.succeeded)
    is_offline = _NETWORK.search(output) or (has_failed and _ONLINE.search(job.command))
    causes = []
    if exit and exit.network_note:  # a background command's output may lack it
        output += "" if exit.network_note in output else f"\n[{exit.network_note}]"
    elif is_offline and state.options.network is not True:
        hosts = some_of(state.hosts, 20)
        causes.append(feedback.ONLY_HOSTS.format(hosts) if state.hosts else feedback.NO_NETWORK)
    if _FILES.search(output):
        causes.append(feedback.READ_ONLY)
        if guards_originals(state, job):
            causes.append(feedback.ORIGINALS)
        if ".git/" in output and not state.options.can_commit:
            causes.append(feedback.GIT_READ_ONLY)
    if state.options.hide and "not a git repository" in output.lower():
        causes.append(feedback.GIT_HIDDEN)
    is_hidden = _ENV_FILE.search(job.command) or (has_failed and _HIDDEN.search(job.command))
    if is_hidden or _DENIED.search(output):
        causes.append(feedback.HIDDEN)
    if not causes:
        return output
    advice = feedback.ASK_FOR_OUTSIDE if job.by_model else feedback.WIDEN_THE_SANDBOX
    return f"{output.rstrip()}\n{feedback.SANDBOXED.format(' '.join(causes), advice)}".lstrip()


def _to_run(
    state: AgentState, task: Task, command: str, call: Call | None = None, *, outside: bool = False
) -> Request | None:
    sandbox = confines_the_model(state.options, task.definition)
    if (sandbox and not outside) or _is_permitted(state, command):
        return None
    question = "Run this command outside the sandbox?" if sandbox else "Run this command?"
    would_do = not (sandbox or outside) and task.definition.sandbox is None
    scope = None if state.options.hide else scope_of(command)
    kind: RequestKind = "call" if call else "command"
    return request(kind, task, question, command, call=call, scope=scope, sandbox_would_do=would_do)


def _new_hosts(state: AgentState, task: Task, call: Call, tool: Tool) -> tuple[str, ...]:
    """Return the hosts that a call needs, and that the agent may not reach yet."""
    is_fetch = tool.function is fetch_url
    may_ask = is_fetch or (tool.function is run_command and "hosts" in call.arguments)
    if state.options.network is True or not (may_ask and tool.accepts(call.arguments)):
        return ()
    given = tool.validate(call.arguments)
    is_confined = confines_the_model(state.options, task.definition) and not given.get("outside")
    if not (is_fetch or is_confined):
        return ()
    hosts = [host_of(given["url"])] if is_fetch else dict.fromkeys(given["hosts"])
    new = (host for host in hosts if not (is_listed(host, state.hosts) or is_localhost(host)))
    return tuple(map(to_list, new) if is_fetch else new)


def _would_repeat(state: AgentState, task: Task, call: Call) -> bool:
    """Return whether the task, or the one that added it, called the tool before starting over."""
    adder = state.tasks.get(state.tasks.whole(task).definition.added_by)
    has_called = call.name in (*task.ask_before, *(adder.ask_before if adder else ()))
    return has_called and _scope_of_recalls(task, call) not in state.always_allowed


def _scope_of_recalls(task: Task, call: Call) -> str:
    return f"calling {call.name} again in {task.parent or task.id}"


def _is_permitted(state: AgentState, command: str) -> bool:
    """Return whether a command may run unconfined and unasked, which none may under --hide."""
    options = state.options
    is_covered = scope_of(command) in state.always_allowed or is_allowed(command, options.allow)
    return (options.yes or is_covered) and not options.hide
