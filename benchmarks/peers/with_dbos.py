"""DBOS, tuned: SQLite in WAL mode, and the last 20 messages in each request."""

import json
import sqlite3
from contextlib import closing

import openai
from dbos import DBOS, SetWorkflowID
from work import work

STEP = {"type": "object", "properties": {"step": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "work", "parameters": STEP}}]
client = openai.OpenAI(api_key="none")
durable_work = DBOS.step()(work)


@DBOS.step()
def next_reply(recent):
    messages = [{"role": "user", "content": "Work."}, *recent]
    completion = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    return completion.choices[0].message.model_dump(exclude_none=True)


@DBOS.workflow()
def loop():
    recent = []
    while True:
        reply = next_reply(recent)
        [call] = reply["tool_calls"]
        result = durable_work(**json.loads(call["function"]["arguments"]))
        answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
        recent = [*recent[-18:], reply, answer]


with closing(sqlite3.connect("store/dbos.sqlite")) as database:
    database.execute("PRAGMA journal_mode=WAL")
url = "sqlite:///store/dbos.sqlite"
DBOS(config={"name": "peer", "system_database_url": url, "enable_otlp": False})
DBOS.launch()
with SetWorkflowID("the-run"):
    loop()
