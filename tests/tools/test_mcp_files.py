"""What another client's MCP file says takes effect, is refused, or is named in a notice."""

import json
import sys
from pathlib import Path

import pytest
from scripted import call, done

from agent import UsageError

# Each tool returns what the server was started with, but `hang` never answers.
LAB = """
import json, os, sys
about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "lab", "version": "1"}}
own = {name: value for name, value in os.environ.items() if name.startswith("LAB_")}
tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("look", "dose", "hang")]
results = {
    "initialize": {"protocolVersion": "2025-06-18", **about},
    "tools/list": {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": json.dumps([sys.argv[1:], own])}]},
}
for asked in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "No such method"}}
    if asked["method"] in results:
        answer = {"result": results[asked["method"]]}
    if "id" in asked and asked.get("params", {}).get("name") != "hang":
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""
PYTHON = sys.executable
ENTRY = {"command": PYTHON, "args": ["lab.py"]}
ABSENT = {"command": "./absent"}


def file_with(outside=(), /, **keys):
    return {"mcpServers": {"lab": ENTRY | keys}, **dict(outside)}


@pytest.fixture
def run(lab, server):
    """Runs an agent with this file, whose model makes these calls."""

    def run(content, *tools, name="mcp.json", **options):
        lab.write("lab.py", LAB)
        lab.write(name, content if isinstance(content, str) else json.dumps(content))
        server.will(*(call(f"lab__{tool}") for tool in tools), done())
        return lab.run_task(mcp=name, **options)

    return run


def offered(server):
    return {name for name in server.requests[-1].tools if "__" in name}


FULL = {"command": PYTHON, "args": ["lab.py", "-v"], "env": {"LAB_A": "1"}}
COMMENTED = f"""\ufeff// The balance.
{{"servers": {{"lab": {{
  "command": {json.dumps(PYTHON)}, /* "url": "http://old" */
  "args": ["lab.py", "-v",],
  "env": {{"LAB_A": 1}}, // a number
}},}}, "inputs": []}}"""
LOCAL = {"type": "local", "command": [PYTHON, "lab.py", "-v"], "environment": {"LAB_A": "1"}}
NESTED = {"command": {"path": PYTHON, "args": FULL["args"], "env": FULL["env"]}, "settings": {}}
FORMS = {
    "vs_code": {"servers": {"lab": FULL | {"type": "stdio", "gallery": True, "version": "1"}}},
    "vs_code_settings": {"mcp": {"servers": {"lab": FULL}, "inputs": []}},
    "comments": COMMENTED,
    "no_wrapper": {"$schema": "urn:lab", "lab": FULL | {"description": "Costs ${MUCH}"}},
    "empty_url": {"mcpServers": {"lab": FULL | {"url": "", "headers": {}, "disabled": False}}},
    "empty_wrapper": {"mcpServers": {}, "servers": {"lab": FULL}},
    "opencode": {"mcp": {"lab": LOCAL | {"enabled": True}, "off": ABSENT | {"enabled": False}}},
    "zed": {"context_servers": {"lab": NESTED}},
    "gemini_allowed": {"mcpServers": {"lab": FULL, "b": ABSENT}, "mcp": {"allowed": ["lab"]}},
    "gemini_excluded": {"mcpServers": {"lab": FULL, "b": ABSENT}, "mcp": {"excluded": ["b"]}},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_starts_the_same_server(run, server, form):
    assert run(FORMS[form], "look", yes=True).exit_code == 0
    assert json.loads(server.requests[-1].last) == [["-v"], {"LAB_A": "1"}]


@pytest.mark.parametrize(("name", "bare"), [("mcp.jsonc", "$SITE"), (".gemini/s.json", "north")])
def test_variables_and_inputs_are_filled_in(run, lab, server, name, bare):
    lab.write(".env", "SITE=north\nINPUT_LAB_PIN=made-up-pin-4711")
    lab.write("lab.env", "LAB_A=from the file\nLAB_B=from the file")
    meanings = {
        "${workspaceFolder}${/}a": f"{lab.root}/a",
        "${workspaceFolderBasename}": lab.root.name,
        "${userHome}": str(Path.home()),
        "${CLAUDE_PLUGIN_ROOT}": str((lab.root / name).parent),
        "${env:SITE} {env:SITE} ${UNSET:-south}": "north north south",
        "${input:room} ${input:lab-pin}": "12 [redacted]",
        "$SITE": bare,
        "${SITE%h} $UNSET": "${SITE%h} $UNSET",
    }
    inputs = [{"id": "room", "default": "12"}, {"id": "lab-pin", "password": True}]
    keys = {"env": {"LAB_B": "$SITE"}, "envFile": "${workspaceFolder}/lab.env", "trust": True}
    run(file_with({"inputs": inputs}, args=["lab.py", *meanings], **keys), "look", name=name)
    args, env = json.loads(server.requests[-1].last)
    assert args == list(meanings.values()) and env == {"LAB_A": "from the file", "LAB_B": "north"}


def test_an_env_file_needs_the_same_trust_as_any(run, lab):
    lab.write("lab.env", "NODE_OPTIONS=--inspect")
    with pytest.raises(UsageError, match="line 1: NODE_OPTIONS"):
        run(file_with(envFile="lab.env"))
    assert run(file_with(envFile="lab.env"), trust=True).exit_code == 0


@pytest.mark.parametrize(
    ("content", "left"),
    [
        (file_with(includeTools=["look", "dose"], excludeTools=["dose"]), ["look"]),
        (file_with(includeTools=[]), []),
        (file_with(excludeTools=["look"], disabledTools=["dose"]), ["hang"]),
        (file_with(tools=["*"], disabledTools=["h*"]), ["look", "dose"]),
        (file_with({"tools": {"exclude": ["dose"]}}, excludeTools=["hang"]), ["look"]),
        (file_with({"mcp": {"allowed": []}}), []),
    ],
)
def test_only_the_tools_that_the_file_allows_are_offered(run, server, content, left):
    assert run(content).exit_code == 0
    assert offered(server) == {f"lab__{name}" for name in left}


@pytest.mark.parametrize(
    ("content", "approved"),
    [
        (file_with(trust=True), 2),
        (file_with(alwaysAllow=["look"], autoApprove=[]), 1),
        (file_with(trust=False, alwaysAllow=["*"], tools=["*"]), 0),
        (file_with({"autoAccept": True, "permission": "allow"}), 0),
    ],
)
def test_approval_is_waived_only_by_a_key_of_the_server(run, server, content, approved):
    outcome = run(content, "look", "dose")
    assert len(server.requests[-1].results) == approved
    assert (outcome.reason == "approval") == (approved < 2)


def test_a_call_past_its_timeout_has_an_unknown_outcome(run, server):
    run(file_with(timeout=0.2, trust=True), "hang", "look")
    late, answered = server.requests[-1].results
    assert late.startswith("outcome unknown") and answered == "[[], {}]"


def test_what_has_no_effect_or_two_meanings_is_named(run, lab):
    run(file_with({"theme": "dark"}, dev={"watch": "*"}, headers={"A": "b"}, timeout=1800))
    assert "no effect in Stayer: theme, lab.dev, lab.headers." in lab.said()
    assert "timeout is read as 1800 s" in lab.said()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (file_with(sandboxEnabled=True), "sandboxEnabled"),
        (file_with(oauth={"clientId": "a"}), "oauth"),
        (file_with(allowedTools=[]), "allowedTools"),
        (file_with(alwaysAllow=True), "alwaysAllow"),
        (file_with(disabled="soon"), "disabled"),
        (file_with(serverUrl="http://127.0.0.1:1"), '"command" or a "url"'),
        (file_with(envFile="absent.env"), "no file .*absent.env"),
        (file_with(args=["${input:api-key}"]), "Set INPUT_API_KEY"),
        (file_with(args=["${command:pick}"]), "command:pick} is not supported"),
        (file_with(env={"A": "{file:~/key}"}), "file:~/key} is not supported"),
        (file_with({"tools": {"lab_*": False}}), r'"tools.lab_\*" may limit'),
        (file_with({"tools": {"exclude": ["lab__dose"]}}), '"tools.exclude" may limit'),
        (file_with({"permission": {"*": "deny"}}), '"permission" may limit'),
        (file_with({"permissions": {"deny": ["mcp__lab__dose"]}}), '"permissions" may limit'),
        (file_with({"disabledMcpjsonServers": ["lab"]}), '"disabledMcpjsonServers" may limit'),
        ('// Two.\n{"lab": {"command": "a", "command": "b"}}', 'Duplicate key "command"'),
        ("```json\n{}\n```", "Markdown fence"),
        ('// Cut.\n{"lab": {"command": "a"}', "line 2 is not valid JSON"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(run, content, cause):
    with pytest.raises(UsageError, match=cause):
        run(content)


def test_a_list_of_tools_takes_either_name_and_a_typo_is_named(run, lab, server):
    run(file_with(includeTools=["lo*", "dose"], excludeTools=["lab__dose", "hnag"]))
    assert [name for name in server.requests[0].tools if "__" in name] == ["lab__look"]
    assert "has no tool like hnag" in lab.said()


def test_a_backslash_is_never_dropped(run):
    content = json.dumps(file_with(cwd="HERE"))
    assert run(f"// from C:\\Users\n{content}".replace("HERE", ".")).exit_code == 0
    with pytest.raises(UsageError, match="write a backslash as"):
        run(content.replace("HERE", "C:\\Users"))


def test_an_unknown_variable_is_named(run, lab):
    run(file_with({"permissions": {"allow": ["mcp__lab"]}}, env={"LAB_A": "${user_config.dir}"}))
    assert "${user_config.dir} is no variable" in lab.said()


def test_a_file_with_no_server_is_named(run, lab):
    run(file_with({"mcp": {"allowed": ["Lab"]}}))
    assert "enables no server" in lab.said()
