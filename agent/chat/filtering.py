"""Find which remembered texts a content filter refuses, so that they can be left out of prompts."""

from collections.abc import Awaitable, Callable, Sequence


async def refused_among(
    texts: Sequence[str], is_refused: Callable[[Sequence[str]], Awaitable[bool]]
) -> list[str]:
    """Bisect texts that were refused together. Empty if only their combination is refused."""
    if len(texts) == 1:
        return list(texts)
    refused = []
    for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]):
        if await is_refused(half):
            refused += await refused_among(half, is_refused)
    return refused
