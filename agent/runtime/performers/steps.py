"""Ask the model for a task's next step, with a conversation that fits its window."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from agent.common import threads
from agent.common.errors import Pause
from agent.common.text import shorten
from agent.common.threads import Clock
from agent.llm import interface as llm
from agent.llm.client import FULL, size_of
from agent.memory.recall import ChatOpening, with_steps
from agent.runtime import prompts
from agent.runtime.actions import Record
from agent.runtime.decisions import finished
from agent.runtime.decisions.calls import (
    after_filtered_reply,
    after_reply_without_calls,
    before_step,
    too_large,
)
from agent.runtime.decisions.planning import after_plan
from agent.runtime.event_log import EventLog
from agent.runtime.performers.model import PromptSources, Requests, RunModel, StableParts
from agent.runtime.prompts import feedback
from agent.runtime.prompts.trimming import (
    choices,
    count_to_drop,
    for_small_model,
    list_of_steps,
    masks_for_images,
    masks_for_old_results,
    summary_prompt,
)
from agent.state import events as ev
from agent.state.model import ENDING_TOOLS, Message, Usage
from agent.state.queries import calls_by_schema, gives_the_output, is_planning, messages_of
from agent.state.task import Task
from agent.tools.context import Outputs, OutputType
from agent.tools.declare import Tool, tools_for
from agent.tools.images import data_urls
from agent.tools.workflow import mark_task_complete
from agent.views.report import changed_files

LONGEST_SUMMARY = 8000


@dataclass(frozen=True)
class StepPerformer:
    log: EventLog
    clock: Clock
    model: RunModel
    requests: Requests
    sources: PromptSources
    tools: Mapping[str, Tool]
    outputs: Outputs
    output_type: OutputType | None
    chat: ChatOpening | None

    async def ask_model(self, task: Task) -> Record:
        log, context = self.log, self.model.context
        parts = await self.requests.connect(task)
        if not messages_of(log.state, task.id):
            files, changed = await self.sources.files(), await self._changed_files(task)
            text = self._first_message(task, files, changed, context.budget)
            log.record(ev.Prompted(task_id=task.id, text=text))
        prompt, size = await self._fitting_prompt(task, parts)
        if size > context.budget / FULL:
            return too_large(log.state)
        if references := [name for message in prompt.messages for name in message.images]:
            urls = await threads.run(lambda: data_urls(self.outputs, references))
            if lost := [m for m in messages_of(log.state, task.id) if set(m.images) - urls.keys()]:
                results = masks_for_images(lost, feedback.IMAGE_LOST)
                return Record([ev.Masked(task_id=task.id, results=results)])
            prompt = replace(prompt, images=urls)
        if isinstance(answer := await self.requests.send(prompt, task, parts), Record):
            return answer
        reply, usage = answer
        if reply.filtered:
            return after_filtered_reply(task, usage)
        await self.requests.record(task.id, reply, usage)
        if reply.calls:
            return Record()
        if self.chat and reply.text.strip():
            return Record([finished(task, "completed", reply.text.strip())])
        return after_reply_without_calls(log.state, log.state.tasks[task.id], prompt, reply)

    async def _fitting_prompt(self, task: Task, parts: StableParts) -> tuple[llm.Prompt, int]:
        """With its size. Old results are masked first, and summarised if that is not enough."""
        budget, prompt = self.model.context.budget, await self._prompt(task.id, parts)
        messages, size = messages_of(self.log.state, task.id), size_of(prompt)
        can_recall = "search_history" in self.tools
        if results := masks_for_old_results(messages, budget, size - budget, can_recall=can_recall):
            self.log.record(ev.Masked(task_id=task.id, results=results))
            size = size_of(prompt := await self._prompt(task.id, parts))
        if size <= budget:
            return prompt, size
        overhead = size - sum(message.size for message in messages_of(self.log.state, task.id))
        await self._compact(task, max(budget - overhead, budget // 4))
        prompt = await self._prompt(task.id, parts)
        return prompt, size_of(prompt)

    def _first_message(
        self, task: Task, files: list[str], changed: list[str], budget: int, summed_up: str = ""
    ) -> str:
        if self.chat:
            return summed_up
        now = self.clock.now()
        return prompts.first_task_message(
            self.log.state, task, files, changed, now, budget, summed_up
        )

    async def _changed_files(self, task: Task) -> list[str]:
        log, is_a_review = self.log, task.definition.role == "review"
        home, state = log.writer.home, log.state
        return (
            await threads.run(lambda: changed_files(home, state, log.redactor))
            if is_a_review
            else []
        )

    async def _prompt(self, task_id: str, parts: StableParts) -> llm.Prompt:
        log, budget, is_small = self.log, self.model.context.budget, self.model.is_small
        log.record(*before_step(log.state, log.state.tasks[task_id], self.clock.now(), budget))
        state, task = log.state, log.state.tasks[task_id]
        tools = list(tools_for(task, self.tools).values())
        tools = [self._as_offered(tool, task) for tool in tools]
        if self.chat and not calls_by_schema(state):  # a reply without calls ends the turn
            tools = [tool for tool in tools if tool.name not in ENDING_TOOLS]
        if is_small:
            tools = list(
                for_small_model(tools, task, messages_of(state, task_id), state.quirks.vision)
            )
        messages, specs = list(prompts.task_messages(state, task)), [tool.spec for tool in tools]
        if self.chat:
            prompt = with_steps(self.chat(self.model.context.window), messages, specs)
        else:
            system = prompts.system_prompt(
                state, task, parts.plan, parts.memory, budget, is_small=is_small
            )
            prompt = llm.Prompt(
                "step", system, messages, specs, goal=state.goals[-1], task=task.description
            )
        if not calls_by_schema(state):
            return prompt
        paths = await self.sources.paths(" ".join(one.content for one in prompt.messages))
        allowed = choices(tools, state, task, paths, self.outputs.limit)
        return replace(prompt, schema_calls=True, choices=allowed)

    def _as_offered(self, tool: Tool, task: Task) -> Tool:
        """The last task's result may have a shape, and only a review can leave one unconfirmed."""
        if tool.function is not mark_task_complete:
            return tool
        if task.definition.role != "review":
            tool = tool.offering({"result": tool.properties["result"]})
        if self.output_type and gives_the_output(self.log.state, task):
            tool = self.output_type.offered_in(tool)
        return tool

    async def _compact(self, task: Task, budget: int) -> None:
        """A summary replaces the older messages. `budget` is what the task's messages may take."""
        # First: nothing may delay recording the summary.
        files, changed = await self.sources.files(), await self._changed_files(task)
        messages = messages_of(self.log.state, task.id)
        dropped = count_to_drop(messages, keep=budget // 4)
        said, usage = await self._summarise(task.conversation.summary, messages[1:dropped], budget)
        text = self._first_message(task, files, changed, budget // 2, said)
        self.log.record(
            ev.Compacted(task_id=task.id, dropped=dropped, summary=said, text=text, usage=usage)
        )

    async def _summarise(self, earlier: str, old: list[Message], budget: int) -> tuple[str, Usage]:
        most, usage, is_filtered = min(budget // 4, LONGEST_SUMMARY), Usage(), False
        if not old:
            return shorten(earlier, most), usage
        try:
            reply, usage = await self.model.ask(summary_prompt(earlier, old, max(budget - most, 0)))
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
        return list_of_steps(shorten(earlier, most // 2), old, most // 2), usage


# MERGED: Ask the model for a goal's plan, or for what it wants to read first.


@dataclass(frozen=True)
class PlanPerformer:
    log: EventLog
    clock: Clock
    requests: Requests
    sources: PromptSources
    tools: Mapping[str, Tool]

    async def plan_goal(self) -> Record:
        log, model = self.log, self.requests.model
        parts, files = await self.requests.connect(None), await self.sources.files()
        if not is_planning(log.state):  # --untell has just withdrawn the goal
            return Record()
        budget = model.context.budget
        first = prompts.first_planning_message(log.state, files, self.clock.now(), budget)
        if not messages_of(log.state, None):
            log.record(ev.Prompted(task_id=None, text=first))
        tools = [self.tools[name].spec for name in prompts.LOOKING_TOOLS if name in self.tools]
        if tools and files and not model.is_small and prompts.may_look(log.state, budget):
            prompt = prompts.looking_prompt(log.state, parts.memory, budget, tools)
        else:  # if the window has shrunk, the stored message was made for a larger one
            shorter = first if model.context.shrunk else None
            prompt = prompts.planning_prompt(
                log.state, parts.memory, budget, shorter, is_small=model.is_small
            )
        if isinstance(answer := await self.requests.send(prompt, None, parts), Record):
            return answer
        reply, usage = answer
        reply.calls = reply.calls if prompt.tools else []
        await self.requests.record(None, reply, usage)
        return Record() if reply.calls else after_plan(log.state, reply)
