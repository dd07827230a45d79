"""Telling whether two names mean one structure."""

import re
from difflib import SequenceMatcher
from functools import cache
from typing import NamedTuple

from medtta.names import folded, names_a_role, without_role

_SHORT = {"l": "left", "lt": "left", "r": "right", "rt": "right"}
_VARIANTS = _SHORT | {"tumour": "tumor", "oesophagus": "esophagus", "gray": "grey"}
# These say who drew a structure, or that it is one, but not which.
_FILLER = re.compile(
    r"segment|class|roi|voi|region|structure|contour|foreground|whole|gland|v|new|final|corrected"
    r"|auto|automatic|ai|ref|reference|rater|reader|observer|expert|annotator|consensus"
)
_NO_ANATOMY = re.compile(r"body|external|skin|outline|patient|couch\w*|table")
_SIMILAR = 0.8


class Spelling(NamedTuple):
    """Equal for `Kidney_L`, `LeftKidney` and `left kidney mask`."""

    words: tuple[str, ...]
    numbers: tuple[int, ...]


@cache
def spelling(name: str) -> Spelling:
    text = without_role(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    words = (_VARIANTS.get(word, word) for word in re.findall(r"[^\W\d_]+", text))
    return Spelling(tuple(sorted(words)), tuple(map(int, re.findall(r"\d+", text))))


def telling_words(name: str) -> tuple[str, ...]:
    """The words that say which structure it is: none for `Segment_1` or `rater2`."""
    words = spelling(name).words
    return tuple(word for word in words if not (_FILLER.fullmatch(word) or names_a_role(word)))


def is_version_of(name: str, other: str) -> bool:
    """As `GTV-1` and `gtv_auto` are of `GTV`, but `L2` is not of `L1`."""
    return telling_words(name) == telling_words(other) != () and _numbers_agree(name, other)


def resembles(name: str, other: str) -> bool:
    """Whether one could be a slip for the other, as `Splen` or `spleen2` for `spleen`."""
    ours, theirs = telling_words(name), telling_words(other)
    if not (ours and theirs and _numbers_agree(name, other)):
        return False
    if len(ours) != len(theirs):  # run together, as in `spinalcord`
        return sorted("".join(ours)) == sorted("".join(theirs))
    pairs = zip(ours, theirs, strict=True)
    return all(SequenceMatcher(None, *pair).ratio() >= _SIMILAR for pair in pairs)


def is_outline(name: str) -> bool:
    """The body or the couch, which nearly every radiotherapy plan outlines."""
    return any(map(_NO_ANATOMY.fullmatch, folded(name).split("_")))


def _numbers_agree(name: str, other: str) -> bool:
    ours, theirs = spelling(name).numbers, spelling(other).numbers
    return ours == theirs or not (ours and theirs)
