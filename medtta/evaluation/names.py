"""What the names of a cohort's structures say, before any voxel is read."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from medtta.data.io.dicom.index import label_modality
from medtta.data.io.labels import structure_names
from medtta.data.io.numbering import LABEL_MAP, Numbering
from medtta.data.io.sources import ImageSource, Structures, files_of
from medtta.data.io.spelling import is_outline, is_version_of, spelling, telling_words
from medtta.errors import InputError
from medtta.names import some_of


@dataclass(frozen=True)
class Names:
    """Of the structures in each of the predictions, or in each of the labels."""

    listed: Mapping[ImageSource, list[str] | None]
    """None for a label map, whose structures have numbers only."""

    @classmethod
    def of(cls, sources: Iterable[ImageSource], numbering: Numbering) -> Self:
        listed = {}
        for source in sources:
            with suppress(InputError):  # that case fails alone, once it is read
                names = structure_names(source)
                listed[source] = names and [name for name in names if not numbering.ignores(name)]
        return cls(listed)

    @property
    def all(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.listed.values() for name in names or ()))

    @property
    def telling(self) -> bool:
        """Whether every mask says by name what its structures are."""
        listed = self.listed.values()
        return None not in listed and all(any(map(telling_words, one)) for one in listed if one)

    @property
    def has_extras(self) -> bool:
        """A plan, or a folder of files, holds whatever else someone needed."""
        return any(
            isinstance(source, Structures) or label_modality(files_of(source)[0]) == "RTSTRUCT"
            for source in self.listed
        )

    def lacking(self, numbering: Numbering) -> dict[ImageSource, str]:
        """Tools omit what they do not find. But if no case has a class, the names are wrong."""
        named = {source: names for source, names in self.listed.items() if names}
        lacking = {
            source: names[0]
            for source, names in named.items()
            if (numbering.predicted or isinstance(source, Structures))
            and not any(map(numbering.knows, names))
            and all(map(telling_words, names))
            and not any(is_version_of(n, c) for n in names for c in numbering.classes.values())
        }
        return lacking if len(lacking) < len(named) else {}

    def check_cover(self, numbering: Numbering, other: "Names | None" = None) -> None:
        """Refuse unused names that could be a lacking class's, as no mask has them beside it.

        Predictions may lack a class in single cases. A label in one file is judged as it is read.
        """
        if numbering.label_map or None in self.listed.values():
            return
        folders = [names for one, names in self.listed.items() if isinstance(one, Structures)]
        judged = [self.all] if numbering.predicted else folders
        known = [*judged, *self.listed.values(), *(other.listed.values() if other else ())]
        held = {tuple(names): set(map(numbering.class_of, names)) for names in known if names}
        instead = [tuple(names) for names in judged if names and any(held[tuple(names)])]
        for value, wanted in numbering.classes.items():
            beside = {name for names, found in held.items() if value in found for name in names}
            unused = {name for names in instead if value not in held[names] for name in names}
            suspects = [
                name
                for name in _without(sorted(unused), beside)
                if telling_words(name) and not (numbering.knows(name) or is_outline(name))
            ]
            if suspects:
                raise InputError(
                    f"Where the {'predictions' if numbering.predicted else 'labels'} have no "
                    f"structure called {wanted}, they have {some_of(suspects)}, which may be the "
                    f"same by another name. Give each class's names in {LABEL_MAP}, or leave "
                    f"{wanted} out of the classes."
                )


@dataclass(frozen=True)
class Matched:
    """Classes for two sides that name their structures, where the user has named none."""

    classes: dict[int, str]
    numbers: dict[str, int]
    """For every name on either side: its class, or 0."""

    @classmethod
    def of(cls, predicted: Names, true: Names) -> Self:
        ours, theirs = predicted.all, true.all
        if len(ours) == len(theirs) == 1 and is_version_of(ours[0], theirs[0]):
            return cls({1: theirs[0]}, {ours[0]: 1, theirs[0]: 1})
        spurious, missed = _without(ours, theirs), _without(theirs, ours)
        shared = _without(theirs, missed)
        if ours and theirs and (not shared or (spurious and missed and not true.has_extras)):
            raise InputError(
                f"Only the predictions have {some_of(spurious)}, and only the labels have "
                f"{some_of(missed)}. Name the classes with --class, and give each side's names "
                "for them with --prediction-map and --label-map."
            )
        scored = [*(shared if shared and true.has_extras else theirs)]
        if not (theirs and (true.has_extras or predicted.has_extras)):
            scored += spurious
        # In the predictions' order, so that `--region` can go by their numbers.
        order = [spelling(name) for name in (*ours, *theirs)]
        scored.sort(key=lambda name: order.index(spelling(name)))
        names = {spelling(name): name for name in scored}
        values = {key: value for value, key in enumerate(names, 1)}
        numbers = {name: values.get(spelling(name), 0) for name in (*ours, *theirs)}
        return cls(dict(enumerate(names.values(), 1)), numbers)

    @property
    def unscored(self) -> list[str]:
        return [name for name, value in self.numbers.items() if not value]


def _without(names: Sequence[str], others: Collection[str]) -> list[str]:
    excluded = set(map(spelling, others))
    return [name for name in names if spelling(name) not in excluded]
