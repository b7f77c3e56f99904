"""An MCP tool's result for the model. Whatever cannot be passed on is named."""

import base64
import json
from contextlib import suppress

from mcp import types

from agent.errors import ToolError
from agent.state.clean import as_text
from agent.tools.images import Illustrated


def for_model(result: types.CallToolResult) -> str | Illustrated:
    """Decode a result, which can be slow. Raise ToolError if the server calls it an error."""
    lines, images = [], list[bytes]()
    for part in result.content:
        match part:
            case types.TextContent(text=text):
                lines.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents() as document):
                lines += (f"[{document.uri}]", document.text)
            case types.ResourceLink():
                lines.append(_link(part))
            case types.ImageContent() | types.AudioContent():
                what = f"{part.type} ({part.mime_type})"
                lines.append(_binary(what, part.mime_type, part.data, images, result.is_error))
            case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
                kind = file.mime_type or "binary"
                what = f"{file.uri} ({kind})"
                lines.append(_binary(what, kind, file.blob, images, result.is_error))
    structured = result.structured_content
    if structured is not None and not _repeats(structured, lines):
        lines.append(as_text(structured))
    text = "\n".join(lines)
    if result.is_error:
        raise ToolError(text or "the server gave no reason.")
    return Illustrated(text, images) if images else text or "Done."


def _link(link: types.ResourceLink) -> str:
    about = ", ".join(filter(None, (link.title or link.name, link.description, link.mime_type)))
    return f"[a link to {link.uri}: {about}]"


def _binary(what: str, kind: str, encoded: str, images: list[bytes], is_error: bool) -> str:
    """Return the text that stands for binary data. An image is also added to `images`."""
    try:
        data = base64.b64decode(encoded)
        if kind.startswith("text/") or kind.endswith(("json", "xml")):
            return f"[{what}]\n{data.decode()}"
    except UnicodeDecodeError:
        return f"[{what}, not shown: it is not UTF-8.]"
    except ValueError:
        return f"[{what}, not shown: it is not valid base64.]"
    if not kind.startswith("image/"):
        return f"[{what}, not shown: only text and images can be.]"
    if is_error:
        return f"[{what}, not shown: it came with an error.]"
    images.append(data)
    return f"[{what}]"


def _repeats(structured: object, texts: list[str]) -> bool:
    """Servers often send one value both ways. The SDK wraps it, and sends a list in parts."""
    if any(_says(text, structured) for text in texts):
        return True
    if not (texts and isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    value = structured["result"]
    if isinstance(value, list) and len(value) == len(texts):
        return all(map(_says, texts, value))
    return len(texts) == 1 and _says(texts[0], value)


def _says(text: str, value: object) -> bool:
    with suppress(ValueError, RecursionError):
        return text == value or bool(json.loads(text) == value)
    return False
