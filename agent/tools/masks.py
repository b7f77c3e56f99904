"""What the model is shown in place of a secret, and the rule that it is never written back."""

import re
from collections.abc import Iterator

from agent.errors import ToolError
from agent.state import shapes
from agent.state.clean import REDACTED, Cleaner
from agent.state.model import AgentState
from agent.tools.context import BuiltinContext
from agent.tools.outputs import PREFIX

STARS = "\n[A secret is shown as stars. The file has its real value, which edit_file keeps.]"
_MASK = re.compile(rf"{re.escape(REDACTED)}|\*{{4,}}")
_LAST_WORD = re.compile(r"\w+(?=\W*\Z)")
_ESCAPE = re.compile(r"\\[nr]")

MaskPlace = tuple[str, str]  # the last word before a mask on its line, and the mask


def margin(cleaner: Cleaner) -> int:
    """Count the bytes on each side of a page that `with_stars` needs to see a cut secret."""
    return 4 * max(shapes.REACH, *map(len, cleaner.secrets), 0)


def with_stars(data: bytes, encoding: str, cleaner: Cleaner) -> bytes:
    """Turn each secret in a file's bytes to stars, so that no offset changes."""
    star = "*".encode(encoding)
    for form in (
        one.encode(as_, "replace") for one in cleaner.secrets for as_ in (encoding, "utf-8")
    ):
        data = data.replace(form, (star * len(form))[: len(form)])
    masked, width = bytearray(data), len(star)
    for start, end, _ in cleaner.shapes_in(
        data[max(star.find(b"*"), 0) :: width].decode("latin-1")
    ):
        masked[start * width : end * width] = star * (end - start)
    return bytes(masked[: len(data)])


def refuse_masks(before: str, after: str, context: BuiltinContext) -> None:
    """Keep a file tool from writing a mask in a secret's place."""
    if puts_back_a_mask(before, after, context.state, context.cleaner):
        raise ToolError(
            "the new text has the mask that was shown in place of a secret. Nothing was changed. "
            "Use edit_file on the text around it, or copy its file with a command."
        )


def puts_back_a_mask(before: str, after: str, state: AgentState, cleaner: Cleaner) -> bool:
    """Whether a text that replaces `before` has a mask where a secret stood, there or elsewhere."""
    if not _MASK.search(after):
        return False
    held = [secret for secret in cleaner.secrets if secret in before]
    held += [before[start:end] for start, end, _ in cleaner.shapes_in(before)]
    has_more_masks = len(_MASK.findall(after)) > len(_MASK.findall(before))
    if has_more_masks and any(after.count(secret) < before.count(secret) for secret in set(held)):
        return True
    shown, own = _masks_so_far(state)
    new = set(_places(after)) - set(_places(before)) - own
    # A secret that was shown alone on its line has no word to know it by.
    if ("", REDACTED) in shown and REDACTED not in before:
        return any(mask == REDACTED for _, mask in new) or bool(new & shown)
    return bool(new & shown)


def exempt_what_is_stored(state: AgentState, cleaner: Cleaner) -> None:
    """Leave alone the shapes in an agent's own goals, tasks and calls, so that none is changed."""
    defined = (task.definition for task in state.tasks.values())
    tasks = [(one.description, one.run, one.check, one.foreach, one.item) for one in defined]
    calls = [call.arguments for message in state.transcript for call in message.calls]
    cleaner.exempt_shapes_in(str((state.goals, tasks, calls)))


def _masks_so_far(state: AgentState) -> tuple[set[MaskPlace], set[MaskPlace]]:
    """Return the masks that may have hidden a secret, and those that the model wrote before."""
    shown, own = {one for goal in state.goals for one in _places(goal)}, set[MaskPlace]()
    file_reads = set[str]()
    for message in state.transcript:
        for call in message.calls:
            if not (call.fault or shown):
                own.update(_places(str(call.arguments)))
            if call.name == "read_file" and PREFIX not in str(call.arguments):
                file_reads.add(call.id)
        if message.role != "assistant":
            # read_file shows a secret as stars, so there the other mask is the file's own text.
            has_stars, is_a_file = STARS in message.content, message.call_id in file_reads
            places = _places(message.content)
            shown |= {one for one in places if (not is_a_file if REDACTED in one else has_stars)}
    return shown, own


def _places(text: str) -> Iterator[MaskPlace]:
    for mask in _MASK.finditer(text):
        line = _ESCAPE.sub("\n", text[max(mask.start() - 60, 0) : mask.start()]).rpartition("\n")[2]
        word = _LAST_WORD.search(line)
        if word or mask[0] == REDACTED:  # a line of stars alone is a rule, or part of a comment
            yield word[0] if word else "", mask[0][: len(REDACTED)]
