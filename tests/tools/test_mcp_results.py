"""All of an MCP tool's result reaches the model, or is named."""

import base64
import io
import json
import sys

import pytest
from catalogue import ANY, TEXT, WHOLE, configure, fields
from internals import for_model
from mcp.types import CallToolResult
from PIL import Image
from scripted import call, done

pytestmark = pytest.mark.slow

BROKEN = """
import json, sys
about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "lab", "version": "1"}}
results = {
    "initialize": {"protocolVersion": "2025-06-18", **about},
    "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
    "tools/call": {"structuredContent": {}},
    "ping": {},
}
for asked in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "No such method"}}
    if asked["method"] in results:
        answer = {"result": results[asked["method"]]}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


def binary(kind, data):
    return {"type": kind.split("/")[0], "mimeType": kind, "data": base64.b64encode(data).decode()}


def file(uri, kind, data):
    blob = base64.b64encode(data).decode()
    return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, "blob": blob}}


def png():
    Image.new("RGB", (4, 4)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_structured_content_is_given_once_and_other_content_is_named(lab, server):
    link = {"type": "resource_link", "uri": "file:///a.cif", "name": "a", "description": "Pt"}
    cases = [
        (texts("Found."), {"gap": 1.12}, 'Found.\n{"gap": 1.12}'),
        (texts('{\n "gap": 1.12}'), {"gap": 1.12}, '{\n "gap": 1.12}'),
        (texts("12"), {"result": "12"}, "12"),
        (texts("a", "2"), {"result": ["a", 2]}, "a\n2"),
        (texts("Two."), {"result": ["a", 2]}, 'Two.\n{"result": ["a", 2]}'),
        ([], {}, "{}"),
        ([], None, "Done."),
        ([link], None, "[a link to file:///a.cif: a, Pt]"),
        ([{"type": "resource", "resource": {"uri": "lab://n", "text": "1"}}], None, "[lab://n]\n1"),
        ([file("lab://t", "text/csv", b"a,b")], None, "[lab://t (text/csv)]\na,b"),
        (
            [binary("audio/wav", b"x")],
            None,
            "[audio (audio/wav), not shown: only text and images can be.]",
        ),
    ]
    for content, structured, _ in cases:
        server.will(call("lab__t", result={"content": content, "structuredContent": structured}))
    failure = {"content": texts("No."), "structuredContent": {"code": 7}, "isError": True}
    server.will(call("lab__t", result=failure), done())
    assert lab.run_task(mcp=configure(lab, {"t": ANY})).exit_code == 0
    assert server.requests[-1].results == [*(case[2] for case in cases), 'Error: No.\n{"code": 7}']


def test_images_are_passed_on_but_for_one_that_cannot_be_decoded():
    content = [binary("image/png", png()), file("lab://p", "image/png", png())]
    content.append({"type": "image", "mimeType": "image/png", "data": "x"})
    result = for_model(CallToolResult.model_validate({"content": content}))
    assert result.images == [png()] * 2
    assert result.text.splitlines() == [
        "[image (image/png)]",
        "[lab://p (image/png)]",
        "[image (image/png), not shown: it is not valid base64.]",
    ]


def test_an_image_reaches_the_model(lab, server):
    server.will(call("lab__t", result={"content": [binary("image/png", png())]}), done())
    assert lab.run_task(mcp=configure(lab, {"t": ANY})).exit_code == 0
    [url] = server.requests[-1].images
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (4, 4)


def test_arguments_are_corrected_before_the_server_checks_them(lab, server):
    point = fields(x=WHOLE, note=TEXT)
    schema = fields(
        {"$defs": {"P": point}},
        points={"type": "array", "items": {"$ref": "#/$defs/P"}},
        count=WHOLE,
        label=TEXT,
        either={"type": ["string", "array"]},
        clear={"type": ["string", "null"]},
        unit={"enum": ["K", "C"]},
    )
    same = {"label": "[1]", "either": "[1]", "clear": None, "unknown": "[1]"}
    server.will(call("lab__t", points='[{"x": "1", "note": null}]', count="3", unit=None, **same))
    server.will(done())
    assert lab.run_task(mcp=configure(lab, {"t": schema})).exit_code == 0
    assert json.loads(server.requests[-1].last) == {"points": [{"x": 1}], "count": 3, **same}


def test_a_result_that_breaks_the_protocol_gets_a_plain_message(lab, server):
    lab.write("broken.py", BROKEN)
    mcp = {"mcpServers": {"lab": {"command": sys.executable, "args": ["broken.py"]}}}
    server.will(call("lab__t"), done())
    lab.run_task(mcp=lab.write("mcp.json", json.dumps(mcp)), yes=True)
    assert server.requests[-1].last.endswith("breaks the protocol: content: Field required")
