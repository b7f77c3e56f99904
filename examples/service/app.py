"""A chat for each user, a tool that needs approval, and jobs that outlive the process."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from lab import Lab, Report, history, measure, order

from agent import Agent, Event, Memory, Outcome, Pause, UsageError, events

DATA = Path(os.environ.get("LAB_DATA", "lab-data"))
AGENTS, LAB = DATA / "agents", Lab(DATA / "lab.sqlite")

User = Annotated[str, Header(alias="X-User")]  # a real service takes this from its login
Text = Annotated[str, Body(embed=True)]

running: set[asyncio.Task[Outcome[Report]]] = set()


def assistant(user: str) -> Agent:
    system = "You help a chemist to order reagents."
    return Agent(
        dir=AGENTS, user=user, system=system, tools=[history, order], deps=LAB, max_steps=8
    )


def job(
    user: str | None,
    id: str,
    goal: str | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Agent[Report]:
    return Agent(
        goal,
        id=id,
        dir=AGENTS,
        user=user,
        tools=[history, measure],
        deps=LAB,
        output_type=Report,
        builtins=[],
        history=False,
        context_files=False,
        max_steps=30,
        on_event=on_event,
    )


def id_of(user: str, name: str) -> str:
    return hashlib.sha256(json.dumps([user, name]).encode()).hexdigest()[:20]


def start(agent: Agent[Report]) -> asyncio.Task[Outcome[Report]]:
    running.add(task := asyncio.create_task(agent.arun()))
    task.add_done_callback(running.discard)
    return task


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    DATA.mkdir(exist_ok=True)
    for found in await Agent.alist(AGENTS):
        if found.status in ("crashed", "interrupted") or found.reason == "provider":
            start(job(found.user, found.id))
    yield
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)


app = FastAPI(lifespan=lifespan)


@app.exception_handler(Pause)
async def paused(_: Request, pause: Pause) -> JSONResponse:
    waiting = [{key: one[key] for key in ("number", "tool", "arguments")} for one in pause.requests]
    return JSONResponse({"reason": pause.reason, "requests": waiting}, 202 if waiting else 503)


@app.exception_handler(UsageError)
async def refused(_: Request, error: UsageError) -> JSONResponse:
    return JSONResponse({"error": str(error).replace(str(AGENTS.resolve()), "this service")}, 400)


@app.post("/chat")
async def chat(user: User, text: Text) -> dict[str, str]:
    """Sending the same text again continues a turn that was cut off."""
    return {"reply": await assistant(user).achat(text, timeout=600)}


@app.post("/chat/requests/{number}")
async def decide(user: User, number: int, approve: bool) -> dict[str, str]:
    agent = assistant(user)
    await (agent.aapprove(number) if approve else agent.adeny(request=number))
    return {"reply": await agent.achat(timeout=600)}


@app.put("/jobs/{name}", status_code=202)
async def begin_job(user: User, name: str, goal: Text) -> None:
    """It answers once the job is on disk, or with the reason why it cannot run."""
    stored = asyncio.get_running_loop().create_future()

    def on_event(event: Event) -> None:
        if event.seq and not stored.done():
            stored.set_result(None)

    run = start(job(user, id_of(user, name), goal, on_event))
    await asyncio.wait([run, stored], return_when=asyncio.FIRST_COMPLETED)
    if run.done() and run.result().reason == "held":
        raise HTTPException(409, "A job of this name is running.")


@app.get("/jobs/{name}")
async def job_status(user: User, name: str) -> dict[str, Any]:
    shown = await job(user, id_of(user, name)).ashow()
    return {key: shown[key] for key in ("status", "reason", "output")}


@app.get("/jobs/{name}/events")
async def job_events(
    user: User, name: str, last_event_id: Annotated[int, Header()] = 0
) -> StreamingResponse:
    agent = job(user, id_of(user, name))
    await anext(agent.events(after=last_event_id - 1 if last_event_id else 0))  # may raise

    async def messages() -> AsyncIterator[str]:
        async for event in agent.events(after=last_event_id, wait=True):
            if data := progress_in(event):
                yield f"id: {event.seq}\ndata: {json.dumps(data)}\n\n"

    return StreamingResponse(messages(), media_type="text/event-stream")


def progress_in(event: Event) -> dict[str, str] | None:
    """Other events hold prompts and paths, which are not for a client."""
    match event:
        case events.CallStarted(name=name):
            return {"started": name}
        case events.CallFinished(name=name, outcome=outcome):
            return {"finished": name, "outcome": outcome}
        case events.TaskFinished(status=status, result=result):
            return {"task": status, "result": result}
        case events.Stopped(stop=stop):
            return {"status": stop.status}
    return None


@app.get("/me")
async def export(user: User) -> dict[str, Any]:
    return await Memory(AGENTS, user).aexport()


@app.delete("/me", status_code=204)
async def erase(user: User) -> None:
    await Memory(AGENTS, user).aforget(agents=True)
    await LAB.query("DELETE FROM actions WHERE user = ?", user)
