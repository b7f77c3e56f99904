"""Ask the model for a goal's plan, or for what it wants to read first."""

from collections.abc import Mapping
from dataclasses import dataclass

from agent.clock import Clock
from agent.prompt import planning
from agent.runtime.actions import Record
from agent.runtime.decisions.plans import after_plan
from agent.runtime.event_log import EventLog
from agent.runtime.performers.requests import Requests
from agent.runtime.prompt_sources import PromptSources
from agent.state import events as ev
from agent.state.queries import is_planning, messages_of
from agent.tools.declare import Tool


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
        room = model.context.room
        first = planning.first_message(log.state, files, self.clock.now(), room)
        if not messages_of(log.state, None):
            log.record(ev.Prompted(task_id=None, text=first))
        tools = [self.tools[name].spec for name in planning.LOOKING_TOOLS if name in self.tools]
        if tools and files and not model.is_small and planning.may_look(log.state, room):
            prompt = planning.looking_prompt(log.state, parts.memory, room, tools)
        else:  # if the window has shrunk, the stored message was made for a larger one
            shorter = first if model.context.shrunk else None
            prompt = planning.prompt(
                log.state, parts.memory, room, shorter, is_small=model.is_small
            )
        if isinstance(answer := await self.requests.send(prompt, None, parts), Record):
            return answer
        reply, usage = answer
        reply.calls = reply.calls if prompt.tools else []
        await self.requests.record(None, reply, usage)
        return Record() if reply.calls else after_plan(log.state, reply)
