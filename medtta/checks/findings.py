"""What a check found, gathered so that one problem never hides the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from medtta.errors import InputError

Level = Literal["ok", "warning", "problem"]


@dataclass
class Topic:
    """A problem would stop a run, or fail a case. A warning is what sound data can show too."""

    entries: list[tuple[Level, str]] = field(default_factory=list)

    def add(self, level: Level, text: str) -> None:
        if (level, text) not in self.entries:
            self.entries.append((level, text))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Record a failure as a problem, and carry on after the block."""
        try:
            yield
        except InputError as error:
            self.add("problem", str(error))


@dataclass
class Findings:
    topics: dict[str, Topic] = field(default_factory=dict)

    def about(self, title: str) -> Topic:
        return self.topics.setdefault(title, Topic())

    def texts(self, level: Level) -> list[str]:
        entries = (entry for topic in self.topics.values() for entry in topic.entries)
        return [text for found, text in entries if found == level]

    def __str__(self) -> str:
        lines = []
        for title, topic in self.topics.items():
            lines += [title, *(f"  {level:9}{text}" for level, text in topic.entries)]
        problems, warnings = len(self.texts("problem")), len(self.texts("warning"))
        return "\n".join([*lines, "", f"{problems} problem(s), {warnings} warning(s)."])
