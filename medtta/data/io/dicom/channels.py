"""Choosing a study's series by number or description, one for each of a network's channels."""

import re
from collections.abc import Sequence
from typing import Protocol, TypeVar

from medtta.errors import InputError


class Described(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def description(self) -> str: ...


T = TypeVar("T", bound=Described)


class MissingChannelError(InputError):
    """No series fits one of the channels, though it may still arrive."""


def series_matches(wanted: str, number: int, description: str) -> bool:
    """Whether `wanted` is the series' number, or part of its description."""
    if wanted.isdecimal():
        return number == int(wanted)
    return _words(wanted) in _words(description)


def choose_channels(wanted: Sequence[str], candidates: Sequence[T]) -> list[T]:
    """Of one study's series, the one for each channel in turn. A doubtful choice is refused."""
    fitting = [_fitting(name, candidates) for name in wanted]
    for name, found in zip(wanted, fitting, strict=True):
        if not found:
            raise MissingChannelError(
                f"The study is incomplete: it has no series for the channel `{name}`."
            )
    for name, found in zip(wanted, fitting, strict=True):
        if len(found) > 1:
            numbers = ", ".join(str(series.number) for series in found)
            raise InputError(
                f"The series {numbers} of the study all fit the channel `{name}`. Give more of "
                "the wanted one's description, or its number."
            )
    chosen = [found for (found,) in fitting]
    if len(set(map(id, chosen))) < len(chosen):
        raise MissingChannelError(
            f"The study is incomplete: one series fits several of the channels "
            f"{', '.join(wanted)}, which need one each."
        )
    return chosen


def _fitting(name: str, candidates: Sequence[T]) -> list[T]:
    """A whole description fits better than a part of one."""
    found = [one for one in candidates if series_matches(name, one.number, one.description)]
    return [one for one in found if _words(one.description) == _words(name)] or found


def _words(text: str) -> str:
    """Scanners and people differ in case and separators, but `T2*` is not `T2`."""
    return re.sub(r"[\s._/\\-]+", " ", text.casefold())
