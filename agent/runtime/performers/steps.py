"""Ask the model for a task's next step, or for a goal's plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from agent.clock import Clock
from agent.errors import Pause
from agent.llm import interface as llm
from agent.llm.context import FULL, size_of
from agent.prompt import planning, summary
from agent.prompt import task as task_prompt
from agent.prompt.choices import choices
from agent.runtime.actions import Record
from agent.runtime.decisions import replies
from agent.runtime.decisions.plans import after_plan
from agent.runtime.event_log import EventLog
from agent.runtime.performers.model import ModelClient
from agent.runtime.performers.reply_message import record_reply
from agent.runtime.prompt_sources import PromptSources, StableParts
from agent.state import directions
from agent.state import events as ev
from agent.state.clean import shorten
from agent.state.model import Message
from agent.state.queries import calls_by_schema, messages_of
from agent.state.task import Task
from agent.state.usage import Usage
from agent.tools.declare import Tool
from agent.tools.outputs import EXCERPT, Outputs

MOST_OVERFLOWS = 4  # in a row
LONGEST_SUMMARY = 8000
SHORTENED = (
    "What you have told this agent no longer fits the model's window. The prompt has the newest "
    "of it and excerpts of the rest, and the model can read the whole."
)


@dataclass(frozen=True)
class StepPerformer:
    log: EventLog
    clock: Clock
    model: ModelClient
    sources: PromptSources
    tools: Mapping[str, Tool]
    outputs: Outputs

    async def ask_model(self, task: Task) -> Record:
        log, context = self.log, self.model.context
        parts = await self._connect(task)
        if not messages_of(log.state, task.id):
            text = self._first_message(task, await self.sources.files(), context.room)
            log.record(ev.Prompted(task_id=task.id, text=text))
        prompt = await self._prompt(task.id, parts)
        if (size := size_of(prompt)) > context.room:
            overhead = size - sum(message.size for message in prompt.messages)
            await self._compact(task, max(context.room - overhead, context.room // 4))
            prompt = await self._prompt(task.id, parts)
            if (size := size_of(prompt)) > context.room / FULL:
                return replies.too_large(log.state)
        window = context.window
        try:
            reply, usage = await self.model.ask(prompt)
        except llm.ContextOverflowError as overflow:
            return self._shrink(size, window, overflow)
        except llm.PromptFilteredError as error:
            return self._after_filtered_prompt(task, parts, error)
        except llm.ReasoningRejectedError:
            if not any(message.native for message in prompt.messages):
                raise
            return replies.after_rejected_reasoning(log.state)
        except llm.ToolsRejectedError:
            return replies.after_rejected_tools(log.state)
        context.overflows = 0
        if reply.filtered:
            return replies.after_filtered_reply(task, usage)
        with self.model.unrecorded_call():
            await record_reply(log, self.outputs, task.id, reply, usage)
        if reply.calls:
            return Record()
        return replies.after_reply_without_calls(log.state, log.state.tasks[task.id], prompt, reply)

    async def plan_goal(self) -> Record:
        log, context = self.log, self.model.context
        parts, files = await self._connect(None), await self.sources.files()
        first = planning.first_message(log.state, files, self.clock.now(), context.room)
        if not messages_of(log.state, None):
            log.record(ev.Prompted(task_id=None, text=first))
        # If the window has shrunk, the stored message was made for a larger one.
        shorter = first if context.shrunk else None
        prompt = planning.prompt(log.state, parts.memory, context.room, shorter)
        try:
            reply, usage = await self.model.ask(prompt)
        except llm.ContextOverflowError as overflow:
            return self._shrink(size_of(prompt), context.window, overflow)
        except llm.PromptFilteredError as error:
            return self._after_filtered_prompt(None, parts, error)
        context.overflows = 0
        await record_reply(log, self.outputs, None, reply, usage)
        return after_plan(log.state, reply)

    async def _connect(self, task: Task | None) -> StableParts:
        await self.model.connect()
        room = self.model.context.room
        self.outputs.limit = max(min(EXCERPT, room // 4), 1000)
        if not directions.is_whole(self.log.state, room):
            self.log.notice_once("directions", SHORTENED)
        return await self.sources.stable_parts(task, room)

    def _first_message(self, task: Task, files: list[str], room: int, summed_up: str = "") -> str:
        now = self.clock.now()
        return task_prompt.first_message(self.log.state, task, files, now, room, summed_up)

    async def _prompt(self, task_id: str, parts: StableParts) -> llm.Prompt:
        log, room, tools = self.log, self.model.context.room, list(self.tools.values())
        log.record(
            *replies.before_step(log.state, log.state.tasks[task_id], self.clock.now(), room)
        )
        state, task = log.state, log.state.tasks[task_id]
        prompt = llm.Prompt(
            "step",
            task_prompt.system(state, task, parts.plan, parts.memory, room),
            list(task_prompt.messages(state, task)),
            tools=[tool.spec for tool in tools],
            goal=state.goals[-1],
            task=task.description,
        )
        if not calls_by_schema(state):
            return prompt
        paths = await self.sources.paths(" ".join(one.content for one in prompt.messages))
        allowed = choices(tools, state, task, paths, self.outputs.limit)
        return replace(prompt, schema_calls=True, choices=allowed)

    async def _compact(self, task: Task, room: int) -> None:
        """The older messages give way to a summary. `room` is what the task's messages may take."""
        files = await self.sources.files()  # first: nothing may delay recording the summary
        messages = messages_of(self.log.state, task.id)
        dropped = summary.count_to_drop(messages, keep=room // 4)
        said, usage = await self._summarise(task.conversation.summary, messages[1:dropped], room)
        text = self._first_message(task, files, room // 2, said)
        self.log.record(
            ev.Compacted(task_id=task.id, dropped=dropped, summary=said, text=text, usage=usage)
        )

    async def _summarise(self, earlier: str, old: list[Message], room: int) -> tuple[str, Usage]:
        most, usage, is_filtered = min(room // 4, LONGEST_SUMMARY), Usage(), False
        if not old:
            return shorten(earlier, most), usage
        try:
            reply, usage = await self.model.ask(summary.prompt(earlier, old, max(room - most, 0)))
        except llm.ContextOverflowError:
            pass
        except Pause as pause:
            if pause.reason != "model":
                raise
            is_filtered = isinstance(pause, llm.PromptFilteredError)
        else:
            if reply.text.strip() and not reply.cut_off and len(reply.text) <= most:
                return reply.text.strip(), usage
            is_filtered = reply.filtered
        fate = "stopped by a content filter" if is_filtered else "unusable"
        self.log.notice(f"The model's summary was {fate}; a list of the steps stands in for it.")
        return summary.list_of_steps(shorten(earlier, most // 2), old, most // 2), usage

    def _shrink(self, size: int, window: int, overflow: llm.ContextOverflowError) -> Record:
        """A request of this size, made for this window, was refused as too long."""
        context = self.model.context
        if context.window < window:  # another task has met it first
            return Record()
        context.overflowed(size, overflow.window)
        if context.overflows > MOST_OVERFLOWS:
            return replies.too_large(self.log.state)
        return Record(notice="The request was too long for the model; making it shorter.")

    def _after_filtered_prompt(
        self, task: Task | None, parts: StableParts, error: llm.PromptFilteredError
    ) -> Record:
        if self.sources.drop_memory(parts):
            return Record()
        return replies.after_filtered_prompt(self.log.state, task, error)
