"""Split text in any script into words for the index. No word contains query syntax."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

from agent.search.english import ABBREVIATIONS, BASE_FORMS, QUESTION_OPENERS, STOP_WORDS

# Scripts that are written without spaces, and Hangul, which joins particles to its words.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\U00020000-\U0003ffff]+)"
)
_NO_ABBREVIATION = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in ABBREVIATIONS)
_ENDS = (
    rf"""[.!?]{_NO_ABBREVIATION}(?<!\b[A-Z]\.)["')\]]*(?=\s)""",
    rf"[,;](?= (?:{'|'.join(QUESTION_OPENERS)}) [^.!?\n]{{0,300}}\?)",
    "[\u3002\uff01\uff1f\u061f\u0964]+",
    "$",
)
_SENTENCE = re.compile(rf"\S.*?(?:{'|'.join(_ENDS)})", re.MULTILINE)
_ASKING = ("?", "\uff1f", "\u061f")
LONGEST_WORD = 60


class _Folding(dict[int, str]):
    """What `str.translate` makes of each character, worked out when it is first met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)
        if kind == "So":  # an emoji is a word of its own
            folded = f" {character} "
        elif 0x300 <= code <= 0x36F or 0xFE00 <= code <= 0xFE0F or kind == "Cf":
            folded = ""
        elif kind[0] not in "LNM":
            folded = " "
        else:  # Latin and Greek letters lose their accents
            folded = unicodedata.normalize("NFD", character)[0] if code < 0x400 else character
        self[code] = folded
        return folded


_FOLDING = _Folding()


def words(text: str) -> list[str]:
    folded = _fold(text)
    found = folded.split() if folded.isascii() else _with_pairs(folded)
    return [BASE_FORMS.get(word, word)[:LONGEST_WORD] for word in found]


def keywords(text: str) -> list[str]:
    """Return the distinct words that say what a text is about."""
    return [word for word in dict.fromkeys(words(text)) if word not in STOP_WORDS]


def spaced(text: str) -> str:
    """Put a space on each side of every word, so that `in` finds a phrase by whole words."""
    apart = _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", _fold(text))
    return f" {' '.join(apart.split())} "


def sentences(text: str) -> Iterator[re.Match[str]]:
    return _SENTENCE.finditer(text)


def statements(text: str) -> list[str]:
    return [found[0] for found in sentences(text) if not is_question(found[0])]


def is_question(text: str) -> bool:
    return text.rstrip().endswith(_ASKING)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_FOLDING)


def _with_pairs(text: str) -> Iterator[str]:
    for place, part in enumerate(_UNSPACED.split(text)):
        if place % 2:
            yield from part
            yield from map("".join, pairwise(part))
        else:
            yield from part.split()
