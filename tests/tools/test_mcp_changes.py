"""A server changes its list of tools during a run."""

import socket
import subprocess
import sys

import pytest
from catalogue import ANY, SERVER, WHOLE, configure, fields
from lab import until
from scripted import call, done
from services import free_ports

from agent import Agent, UsageError

pytestmark = pytest.mark.slow

# On the newer protocol, the SDK drops the notification that this older call sends.
UNLOCKING = """
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("lab")

def elements(count: int = 1) -> list[str]:
    return ["Pt", "Pd"][:count]

@server.tool()
async def unlock(context: Context) -> str:
    server.add_tool(elements)
    await context.session.send_tool_list_changed()
    return "Unlocked."

server.run()
"""


def change(when=(), **tools):
    return call("lab__admin", tools=tools, **dict(when))


def offered(seen):
    return [name.removeprefix("lab__") for name in seen.tools if name.startswith("lab__")]


@pytest.fixture(params=["old", "new", "http"])
def mcp(lab, request):
    tools = {"admin": ANY, "first": ANY}
    if request.param != "http":
        return configure(lab, tools, request.param)
    [port] = free_ports(1)
    path = configure(lab, tools, url=f"http://127.0.0.1:{port}/mcp")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    lab.processes.append(subprocess.Popen([*SERVER, str(port)], **quiet))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    until(listens)
    return path


def test_a_change_is_offered_at_the_next_step_or_whenever_it_comes(lab, server, mcp):
    def let_it_change(seen):
        lab.write("now", "")
        until(lambda: "lab__third" in lab.said())
        return call("list_files")

    server.will(change(second=ANY, first=None, admin=fields(n=WHOLE)), call("lab__second", n=1))
    server.will(call("lab__first"), change({"when": "now"}, third=ANY), let_it_change, done())
    assert lab.run_task(mcp=mcp).exit_code == 0
    before, after, *_, last = server.requests
    assert offered(before) == ["admin", "first"] and offered(after) == ["admin", "second"]
    assert after.tools["lab__admin"]["parameters"]["properties"] == {"n": WHOLE}
    assert last.results[1] == '{"n": 1}' and "no tool lab__first" in last.results[2]
    assert offered(last) == ["admin", "second", "third"]
    assert "Added: lab__second. Removed: lab__first. Changed: lab__admin." in lab.said()


def test_a_tool_that_a_call_adds_is_offered_even_if_no_notification_comes(lab, server):
    mcp = configure(lab, {}, command=sys.executable, args=[str(lab.write("own.py", UNLOCKING))])
    server.will(
        call("lab__unlock"), call("lab__elements", count=2), call("lab__elements", count=None)
    )
    server.will(done())
    assert lab.run_task(mcp=mcp).exit_code == 0
    assert server.requests[-1].results == ["Unlocked.", "Pt\nPd", "Pt"]


def test_without_and_the_limit_hold_for_later_tools(lab, server):
    mcp = configure(lab, {"admin": ANY})
    server.will(change(erase=ANY, **{f"t{n}": ANY for n in range(130)}), change(t0=None), done())
    assert lab.run_task(mcp=mcp, without=["lab__erase"], context_tokens=100_000).exit_code == 0
    first, full, later = server.requests
    room = 128 - len(first.tools)
    assert offered(full) == ["admin", *(f"t{n}" for n in range(room))]
    assert offered(later) == ["admin", *(f"t{n}" for n in range(1, room + 1))]
    assert f"past the limit of 128: lab__t{room}, " in lab.said()
    assert "--without lab__erase: there is no such tool yet" in lab.said()


def test_a_misspelt_name_in_without_is_still_refused(lab, server):
    with pytest.raises(UsageError, match="There is lab__erase"):
        lab.run_task(mcp=configure(lab, {"erase": ANY}), without=["lab__erse"])


def test_an_approved_call_still_goes_to_a_server_that_has_withdrawn_its_tool(lab, server):
    mcp = configure(lab, {"admin": ANY, "first": ANY}, autoApprove=False)
    server.will(change(first=None) + call("lab__first", n=1), call("lab__first"), done())
    assert lab.run_task(mcp=mcp).reason == "approval"
    for request in (1, 2):
        Agent(resume="a").approve(request)
    assert lab.resume().exit_code == 0
    _, due, later = server.requests[-1].results
    assert due == '{"n": 1}' and "no tool lab__first" in later


def test_a_later_tool_needs_approval_and_its_call_outlasts_the_server(lab, server):
    mcp = configure(lab, {"admin": ANY}, autoApprove=["admin"])
    server.will(change(second=ANY), call("lab__second", n=1), done())
    assert lab.run_task(mcp=mcp).reason == "approval"
    Agent(resume="a").approve()
    assert lab.resume().reason == "tool"
    configure(lab, {"admin": ANY, "second": ANY}, autoApprove=["admin"])
    assert lab.resume().exit_code == 0 and server.requests[-1].last == '{"n": 1}'
