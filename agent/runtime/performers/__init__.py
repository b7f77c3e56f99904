"""Carry out actions. A performer has the effect, and hands its result to a decision.

Each performer is a function of the run's context. Those in `steps` ask the model, those in `tools`
call its tools, those in `commands` run jobs, and those here read or write plain files.
"""

from collections.abc import Awaitable
from typing import assert_never

from agent.common import threads
from agent.common.errors import ToolError, UsageError
from agent.common.tracing import span
from agent.runtime import actions
from agent.runtime.actions import Action, Record
from agent.runtime.decisions import after_reading_inputs, finished
from agent.runtime.performers import commands, steps, tools
from agent.runtime.performers.context import RunContext
from agent.runtime.plan_changes import MISSING, input_digest, revise
from agent.runtime.plan_file import outdated_members, read_items
from agent.state import events as ev
from agent.state.model import Call, Stop
from agent.state.queries import withdrawn_with
from agent.state.task import Task
from agent.views.report import reported, write_report


async def perform(run: RunContext, action: Action) -> None:
    """Perform an action and those that follow from it, up to a `Record`, whose pause is raised."""
    while not isinstance(action, Record):
        action = await _effect(run, action)
    run.log.record(*action.events)
    if action.notice:
        run.log.notice(action.notice)
    if action.pause:
        raise action.pause


async def save_report(run: RunContext, stop: Stop) -> None:
    log, writer, state, history = run.log, run.log.writer, run.state, run.snapshots.current
    changes = await threads.run(lambda: reported(run.paths, state, log.redactor, history))
    await log.write(
        writer.check_ownership, lambda: write_report(run.paths, writer.disk, state, stop, changes)
    )


async def _effect(run: RunContext, action: actions.Effect) -> Action:
    match action:
        case actions.AskModel(task):
            return await steps.ask_model(run, task)
        case actions.CallTool(task, call):
            calling = tools.call_tool(run, task, call)
            has_a_span = call.name != "run_command"  # its job has the span
            return await (_traced(run, call, calling) if has_a_span else calling)
        case actions.FinishCall():
            return await tools.finish_call(run, action)
        case actions.RunCommand(task, job, call):
            running = commands.run_command(run, task, job, call)
            return await (_traced(run, call, running) if call else running)
        case actions.CheckCode():
            return await run.protection.check_code(action)
        case actions.CheckInputs():
            state = run.state
            revising = threads.run(lambda: revise(state, None, run.workspace.root))
            return Record((await run.waiter.wait(revising)).events)
        case actions.CheckCommand():
            return await commands.check_background(run, action)
        case actions.CloseCommands():
            return await commands.close_background(run, action.commands)
        case actions.CancelCommand(job, events):
            run.log.record(*events)
            await commands.cancel(run, job)
            return Record()
        case actions.Start(task):
            return await _start(run, task)
        case actions.ListItems(sweep):
            return await _list_items(run, sweep)
        case actions.PlanGoal():
            return await steps.plan_goal(run)
        case actions.Look(call):
            return await tools.look(run, call)
        case actions.EndCycle(ending, event):
            await save_report(run, ending)
            return Record([event])
        case _:
            assert_never(action)


async def _traced(run: RunContext, call: Call, running: Awaitable[Action]) -> Action:
    names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
    with span("execute_tool", call.name, names) as current:
        current.set_content("gen_ai.tool.call.arguments", lambda: call.arguments)
        match result := await running:
            case (
                actions.FinishCall(text=text, outcome=outcome)
                | Record(events=[*_, ev.CallFinished(content=text, outcome=outcome)])
            ):
                current.set_content("gen_ai.tool.call.result", lambda: run.log.redactor.text(text))
                if outcome != "ok":
                    current.fail(outcome)
        return result


async def _start(run: RunContext, task: Task) -> Record:
    revisions_made = run.state.revisions_made
    if task.job:  # a hand edit has reset the task
        await commands.cancel(run, task.job)
    await run.snapshots.before_task(task)
    names, root = () if task.is_sweep else task.definition.inputs, run.workspace.root
    confined, read = task.definition.source == "model", tuple[str, ...]()
    if names:
        hashing = threads.run(lambda: tuple(input_digest(root, n, confined) for n in names))
        read = await run.waiter.wait(hashing)
    for name, digest in zip(names, read, strict=True):
        if digest == MISSING:
            file = "file in the workspace" if confined else "file"
            text = f"Warning: no {file} matches {name}, an input of {task.parent or task.id}."
            run.log.notice_once(task.parent or text, text)
    if run.state.revisions_made != revisions_made:  # it may be edited, skipped or no longer ready
        return Record()
    return after_reading_inputs(run.state, task, read)


async def _list_items(run: RunContext, sweep: Task) -> Record:
    await run.log.sync()  # withdrawn findings are looked up in the journal
    try:
        return Record([await threads.run(lambda: _read_sweep(run, sweep))])
    except (UsageError, ToolError, ValueError) as error:
        cause = f"`foreach` cannot be used: {error}".rstrip(".")
        return Record([finished(sweep, "failed", f"{cause}.")])


def _read_sweep(run: RunContext, sweep: Task) -> ev.Swept:
    state, defined, root = run.state, sweep.definition, run.workspace.root
    file = defined.foreach if isinstance(defined.foreach, str) else None
    if file is not None and defined.source == "model":
        run.workspace.to_read(file)
    items = read_items(defined, state.tasks, root, run.log.redactor)
    for name in items:
        if (other := state.tasks.get(name)) and other.parent != sweep.id:
            raise ValueError(f"another task has the id {name!r}")
    # A model may write each round to the same file, and that leaves the earlier rounds good.
    read = (input_digest(root, file),) if file is not None and defined.source == "plan" else ()
    changed = outdated_members(state.tasks, sweep.id, items)
    withdrawn = withdrawn_with(state, set(changed), run.log.past)
    return ev.Swept(task_id=sweep.id, items=items, read=read, changed=changed, withdrawn=withdrawn)
