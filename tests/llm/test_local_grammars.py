"""Real llama.cpp and Ollama servers compile every kind of schema. `.ci/models` installs them."""

import json
import urllib.request
from contextlib import closing

import pytest
from catalogue import SCHEMAS, configure
from local_models import LlamaCpp, Ollama
from scripted import Say

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [LlamaCpp, Ollama])
def test_the_schema_of_a_reply_compiles(lab, server, tmp_path_factory, kind):
    usual = {name: schema for name, schema in SCHEMAS.items() if name != "doubling"}
    server.will(Say('{"call": {"name": "mark_task_complete", "arguments": {"result": "r"}}}'))
    lab.run_task(mcp=configure(lab, usual), tool_calls="schema")
    # With a short prompt, since each token takes 20 ms.
    short = {"model": "small", "max_tokens": 8, "messages": [{"role": "user", "content": "Go"}]}
    with closing(kind(tmp_path_factory.mktemp("model"))) as real:
        real.boot()
        request = urllib.request.Request(
            f"http://127.0.0.1:{real.port}/v1/chat/completions",
            json.dumps(server.requests[0].body | short).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as answer:
            reply = json.load(answer)["choices"][0]["message"]["content"]
    assert "".join(reply.split()).startswith('{"call')
