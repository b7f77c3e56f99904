"""`semantic`: a local cross-encoder reorders the best hits of the word search."""

import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from agent.errors import UsageError, missing_extra
from agent.memory.history import Turn
from agent.state.clean import Cleaner, one_line

CANDIDATES = 40
RANK_OFFSET = 10  # of reciprocal rank fusion: the lower, the more a top place counts
MOST_TOKENS = 128  # of a query with a turn

_using = threading.Lock()  # its tokenizer is not safe to share, and it takes every core


class Reranker:
    def __init__(self, model: str) -> None:
        """`model` is a name on the Hugging Face Hub, or a folder. It is loaded on first use."""
        if not find_spec("sentence_transformers"):
            raise missing_extra("--semantic", "semantic")
        self._model = model

    def best(self, query: str, hits: Sequence[Turn], k: int) -> list[Turn]:
        """`hits` are in the order of the word search. It blocks."""
        judged, query = hits[:CANDIDATES], Cleaner().text(query)
        if len(judged) < 2 or not k:
            return list(hits[:k])
        with _using:
            pairs = [(query, f"{hit.speaker}: {hit.text}") for hit in judged]
            scores = _load(self._model).predict(pairs, batch_size=8, show_progress_bar=False)
        by_model = sorted(range(len(judged)), key=lambda place: -scores[place])
        fused = {
            place: 1 / (RANK_OFFSET + place) + 1 / (RANK_OFFSET + rank)
            for rank, place in enumerate(by_model)
        }
        order = sorted(fused, key=lambda place: (-fused[place], place))
        return [*(judged[place] for place in order), *hits[CANDIDATES:]][:k]


def to_fetch(reranker: Reranker | None, k: int) -> int:
    return max(k, CANDIDATES) if reranker else k


def reranked(reranker: Reranker | None, query: str, hits: Sequence[Turn], k: int) -> list[Turn]:
    return reranker.best(query, hits, k) if reranker else list(hits)


@cache
def _load(model: str) -> Any:
    from sentence_transformers import CrossEncoder
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        return CrossEncoder(model, device="cpu", max_length=MOST_TOKENS)
    except Exception as error:  # the hub's client raises many kinds
        raise UsageError(
            f"--semantic cannot load {model} ({one_line(str(error), 300)}). "
            "STAYER_RERANKER may name a folder that has it."
        ) from None
