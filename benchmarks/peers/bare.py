"""The least that a durable step can cost: the SDK's plain POST, and one sync for each message.

It sends the last 20 messages, as the peers do. It has no lock, checksum or repair.
"""

import json
import os
from collections import deque
from pathlib import Path

import openai
from work import work

STEP = {"type": "object", "properties": {"step": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "work", "parameters": STEP}}]
client = openai.OpenAI(api_key="none")


def next_message(recent):
    if recent and recent[-1]["role"] == "assistant":
        [call] = recent[-1]["tool_calls"]
        result = work(**json.loads(call["function"]["arguments"]))
        return {"role": "tool", "tool_call_id": call["id"], "content": result}
    messages = [{"role": "user", "content": "Work."}, *recent]
    body = {"model": "m", "messages": messages, "tools": TOOLS}
    return client.post("/chat/completions", body=body, cast_to=object)["choices"][0]["message"]


with Path("store/messages.jsonl").open("a+") as journal:
    journal.seek(0)
    recent = deque(map(json.loads, journal), maxlen=20)
    while True:
        recent.append(next_message(recent))
        print(json.dumps(recent[-1]), file=journal, flush=True)
        getattr(os, "fdatasync", os.fsync)(journal.fileno())
