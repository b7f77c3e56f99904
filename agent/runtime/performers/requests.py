"""Send a prompt for a step or a plan. If a change would avoid a refusal, return that change."""

from dataclasses import dataclass

from agent.llm import interface as llm
from agent.llm.context import size_of
from agent.prompt.situation import is_context_whole
from agent.runtime.actions import Record
from agent.runtime.decisions import replies
from agent.runtime.event_log import EventLog
from agent.runtime.performers.model import RunModel
from agent.runtime.performers.reply_message import record_reply
from agent.runtime.prompt_sources import PromptSources, StableParts
from agent.state import directions
from agent.state.task import Task
from agent.state.usage import Usage
from agent.tools.outputs import EXCERPT, Outputs

MOST_OVERFLOWS = 4  # in a row
SHORTENED = (
    "What you have told this agent no longer fits the model's window. The prompt has the newest "
    "of it and excerpts of the rest, and the model can read the whole."
)
CONTEXT_SHORTENED = (
    "AGENTS.md and the list of skills do not fit the model's window. The prompt has part of them, "
    "and the model can read the rest."
)


@dataclass(frozen=True)
class Requests:
    log: EventLog
    model: RunModel
    sources: PromptSources
    outputs: Outputs

    async def connect(self, task: Task | None) -> StableParts:
        await self.model.connect()
        room = self.model.context.room
        self.outputs.limit = max(min(EXCERPT, room // 4), 1000)
        if not directions.is_whole(self.log.state, room):
            self.log.notice_once("directions", SHORTENED)
        if not is_context_whole(self.log.state, room):
            self.log.notice_once("context files", CONTEXT_SHORTENED)
        return await self.sources.stable_parts(task, room)

    async def send(
        self, prompt: llm.Prompt, task: Task | None, parts: StableParts
    ) -> tuple[llm.Reply, Usage] | Record:
        context = self.model.context
        window = context.window
        try:
            answer = await self.model.ask(prompt)
        except llm.ContextOverflowError as overflow:
            return self._shrink(size_of(prompt), window, overflow)
        except llm.StalePromptError:
            return Record()
        except llm.ToolsRejectedError:
            return replies.after_rejected_tools(self.log.state)
        except llm.RefusedError as error:
            if change := self._after_refusal(prompt, task, parts, error):
                return change
            raise
        context.overflows = 0
        return answer

    async def record(self, task_id: str | None, reply: llm.Reply, usage: Usage) -> None:
        with self.model.unrecorded_call():
            await record_reply(self.log, self.outputs, task_id, reply, usage)

    def _after_refusal(
        self, prompt: llm.Prompt, task: Task | None, parts: StableParts, error: llm.RefusedError
    ) -> Record | None:
        state = self.log.state
        if isinstance(error, llm.ReasoningRejectedError):
            has_any = any(message.native for message in prompt.messages)
            return replies.after_rejected_reasoning(state) if has_any else None
        if task and prompt.images:
            return replies.after_rejected_images(state, task, error)
        if not isinstance(error, llm.PromptFilteredError):
            return None
        if self.sources.drop_memory(parts):
            return Record()
        return replies.after_filtered_prompt(state, task, error)

    def _shrink(self, size: int, window: int, overflow: llm.ContextOverflowError) -> Record:
        """Shrink the context after a request of this size and window was refused as too long."""
        context = self.model.context
        if context.window < window:  # another task has met it first
            return Record()
        context.overflowed(size, overflow.window)
        if context.overflows > MOST_OVERFLOWS:
            return replies.too_large(self.log.state)
        return Record(notice="The request was too long for the model; making it shorter.")
