"""`semantic`: a local cross-encoder reorders the best hits of the word search."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from agent.errors import UsageError, missing_extra
from agent.memory.history import Turn
from agent.memory.store import UserStore
from agent.memory.turn_index import Hit, speakers_named
from agent.search.english import MONTHS
from agent.search.words import words
from agent.state.clean import Cleaner, one_line

# Chosen on the LoCoMo development set; docs/benchmarks.md has the method.
CANDIDATES, CONTEXT_CHARACTERS = 30, 150
OTHER_SPEAKER = 3  # taken off the model's score, if the query names a speaker
RANK_OFFSET = 10  # of reciprocal rank fusion: the lower, the more a top place counts
MOST_TOKENS = 128  # of a query with a turn

_model_lock = threading.Lock()  # its tokenizer is not safe to share, and it takes every core


class Reranker:
    def __init__(self, model: str) -> None:
        """`model` is a name on the Hugging Face Hub, or a folder. It is loaded on first use."""
        if not find_spec("sentence_transformers"):
            raise missing_extra("--semantic", "semantic")
        self._model = model

    def ordered(self, query: str, hits: Sequence[Hit]) -> list[Hit]:
        """Fuses the model's order with that of the word search, which `hits` are in."""
        with _model_lock:
            pairs = [(Cleaner().text(query), _passage(hit)) for hit in hits]
            scores = _load(self._model).predict(pairs, batch_size=8, show_progress_bar=False)
        named = speakers_named({hit.turn.speaker for hit in hits}, set(words(query)))
        for place, hit in enumerate(hits):
            scores[place] -= OTHER_SPEAKER if named and hit.turn.speaker not in named else 0
        by_model = sorted(range(len(hits)), key=lambda place: -scores[place])
        fused = {
            place: 1 / (RANK_OFFSET + place) + 1 / (RANK_OFFSET + rank)
            for rank, place in enumerate(by_model)
        }
        return [hits[place] for place in sorted(fused, key=lambda place: (-fused[place], place))]


class Search:
    """A search by words, done at once. `best` reranks it, which is slow and so holds no lock."""

    def __init__(
        self,
        store: UserStore,
        reranker: Reranker | None,
        query: str,
        k: int,
        *,
        statements_only: bool = False,
    ) -> None:
        self._reranker, self._query, self._k = reranker, query, k
        count, context = (max(k, CANDIDATES), True) if reranker and k else (k, False)
        self._hits = store.search(query, count, statements_only=statements_only, context=context)

    def best(self) -> list[Turn]:
        first, rest = self._hits[:CANDIDATES], self._hits[CANDIDATES:]
        if self._reranker and len(first) > 1:
            first = self._reranker.ordered(self._query, first)
        return [hit.turn for hit in (*first, *rest)][: self._k]


def _passage(hit: Hit) -> str:
    """Join a turn to the one before it, since an answer often lacks its question's words."""
    turn, before = hit
    context = f"{before.speaker}: {before.text[-CONTEXT_CHARACTERS:]} " if before else ""
    day = f"{turn.at.day} {MONTHS[turn.at.month - 1]} {turn.at.year}"
    return f"{day}. {context}{turn.speaker}: {turn.text[: 10 * MOST_TOKENS]}"


@cache
def _load(model: str) -> Any:
    from sentence_transformers import CrossEncoder
    from transformers.utils import logging

    logging.disable_progress_bar()
    load = partial(CrossEncoder, model, device="cpu", max_length=MOST_TOKENS)
    with suppress(Exception):  # with no network, asking the hub for updates takes minutes
        return load(local_files_only=True)
    try:
        return load()
    except Exception as error:  # the hub's client raises many kinds
        raise UsageError(
            f"--semantic cannot load {model} ({one_line(str(error), 300)}). "
            "STAYER_RERANKER may name a folder that has it."
        ) from None
