"""Masking: a preview and a pointer to the whole replace each old tool result.

A change makes the provider's prompt cache miss from there on, so results are masked in batches.
"""

from collections.abc import Iterator, Sequence

from agent.prompt import feedback
from agent.state.clean import one_line
from agent.state.context_files import SKILL_FILE
from agent.state.model import Call, Message

KEPT = 24_000  # characters of the latest messages, and the least that a batch frees
KEPT_REPLIES = 2  # whose results stay, however large
SMALLEST_BATCH = 8  # results
LONGEST_UNMASKED = 400
PREVIEW = 80
MOST_IMAGES = 8  # in a request


def old_results(
    messages: Sequence[Message], budget: int, excess: int, *, can_recall: bool
) -> dict[str, str]:
    """Map call ids to their previews. `excess` is how far the request is over `budget`."""
    kept = min(budget // 3, KEPT)
    old = list(_maskable(messages[: _count_old(messages, kept)])) if can_recall else []
    freed = sum(message.size - LONGEST_UNMASKED for message in old)
    is_a_batch = len(old) >= SMALLEST_BATCH and freed >= kept
    if not (is_a_batch or 0 < excess <= freed - budget // 8):  # or else it is soon full again
        old = []
    previews = {str(one.call_id): _preview(one) for one in old}
    return without_images(_old_images(messages), feedback.IMAGE_REMOVED) | previews


def without_images(messages: Sequence[Message], why: str) -> dict[str, str]:
    return {str(one.call_id): f"{one.content}\n{why}" for one in messages if one.images}


def already_seen(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages from before the model's last reply."""
    return messages[: max(place for place, one in enumerate(messages) if one.role == "assistant")]


def _count_old(messages: Sequence[Message], kept: int) -> int:
    replies = 0
    for place in range(len(messages) - 1, 0, -1):
        kept -= messages[place].size
        if kept < 0 and replies >= KEPT_REPLIES:
            return place + 1
        replies += bool(messages[place].calls)
    return 0


def _maskable(messages: Sequence[Message]) -> Iterator[Message]:
    spared = {call.id for one in messages for call in one.calls if _gives_instructions(call)}
    for one in messages:
        is_large = one.images or len(one.content) > LONGEST_UNMASKED
        if one.role == "tool" and is_large and one.call_id not in spared:
            yield one


def _gives_instructions(call: Call) -> bool:
    is_a_skill = call.name == "read_file" and str(call.arguments.get("path")).endswith(SKILL_FILE)
    return is_a_skill or call.name == "ask_user"


def _old_images(messages: Sequence[Message]) -> list[Message]:
    """Past the limit, pick seen images to drop until half as many are left."""
    if (count := sum(len(one.images) for one in messages)) <= MOST_IMAGES:
        return []
    old = []
    for message in already_seen(messages):
        if message.images and count > MOST_IMAGES // 2:
            old.append(message)
            count -= len(message.images)
    return old


def _preview(result: Message) -> str:
    pointer = f'[Old result, cut. All of it: search_history(text="{result.call_id}")]'
    return f"{one_line(result.content, PREVIEW)}\n{pointer}"
