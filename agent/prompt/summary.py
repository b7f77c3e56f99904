"""Compaction: which of a task's messages go, and the prompt that sums them up."""

from collections.abc import Sequence

from agent.llm.interface import Prompt
from agent.state.clean import as_text, one_line
from agent.state.model import Message

RULES = (
    "Below is an agent's record of its work on a task. Sum it up for that agent, who will see "
    "your summary and not the record. Keep what was done, what was found (with exact figures and "
    "file names), what failed, and what is left. Be brief."
)


def count_to_drop(messages: Sequence[Message], keep: int) -> int:
    """Count the messages to sum up. The rest fit in `keep`, and start with a reply."""
    count = len(messages)
    for place in range(len(messages) - 1, 1, -1):
        keep -= messages[place].size
        if keep < 0:
            break
        if messages[place].role == "assistant":
            count = place
    return count


def prompt(earlier: str, messages: Sequence[Message], budget: int) -> Prompt:
    request = Message(task_id=None, role="user", content=list_of_steps(earlier, messages, budget))
    return Prompt("summary", RULES, [request])


def list_of_steps(earlier: str, messages: Sequence[Message], budget: int) -> str:
    share = max(budget // len(messages) - 20, 80)
    lines = []
    for message in messages:
        calls = " ".join(f"{call.name}({as_text(call.arguments)})" for call in message.calls)
        lines.append(f"{message.role}: {one_line(f'{message.content} {calls}', share)}")
    steps = "\n".join(lines)
    return f"{earlier}\n{steps[max(len(steps) - budget, 0) :]}".strip()
