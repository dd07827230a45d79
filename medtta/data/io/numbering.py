"""Giving a site's structures the model's class numbers."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from medtta.data.io.mask import Mask
from medtta.data.io.sources import ImageSource
from medtta.errors import InputError
from medtta.names import class_name, folded, without_role

log = logging.getLogger(__name__)

_UNNAMED_SEGMENT = re.compile(r"(segment|label)?_?\d*")
_PLANES = ((0, 1), (0, 2), (1, 2))

LabelMap = Mapping[str, int] | Mapping[int, int]
"""From a label's value, or a structure's name, to a class; 0 discards it."""
Ignored = Collection[int | str]
"""The values, or the names of the structures, that mark unlabelled voxels."""

# Labels are read for a site and for `medtta evaluate` alike, so advice names both settings.
LABEL_MAP = "the site's `label_map` (in `evaluate`, --label-map or --prediction-map)"
IGNORE_LABELS = "the site's `ignore_labels` (in `evaluate`, --ignore-label)"


@dataclass(frozen=True)
class Numbering:
    classes: Mapping[int, str]
    label_map: LabelMap
    ignored: Ignored = ()

    @property
    def ignored_values(self) -> list[int]:
        return [key for key in self.ignored if isinstance(key, int)]

    def knows(self, name: str) -> bool:
        return self._class_of(name) is not None

    def ignores(self, name: str) -> bool:
        ignored = {folded(key) for key in self.ignored if isinstance(key, str)}
        return not ignored.isdisjoint((folded(name), without_role(name)))

    def apply(self, mask: Mask, source: ImageSource) -> Mask:
        """Renumber a mask whose own numbers may already be the right ones."""
        mask = self._without_ignored_names(mask.ignoring(self.ignored_values))
        if self.label_map:
            by_value = all(str(key).isdecimal() for key in self.label_map)
            return self._by_value(mask, source) if by_value else self.by_name(mask, source)
        names = list(mask.names.values())
        telling = [name for name in names if not _UNNAMED_SEGMENT.fullmatch(folded(name))]
        if any(map(self.knows, names)) or (len(telling) > 1 and self._named_classes()):
            return self.by_name(mask, source)
        self.warn_if_taken_on_trust(telling, source)
        if not mask.bits and mask.stored.max() == 255 and 255 not in self.classes:
            return self._white_as_one(mask, source) if mask.values() == [255] else mask
        return mask

    def warn_if_taken_on_trust(self, names: Sequence[str], source: ImageSource) -> None:
        """Point out structures that are about to count by their number, whatever their names."""
        classes = self._named_classes()
        if len(names) == 1:
            doubtful = bool(classes) and not any(folded(c) in folded(names[0]) for c in classes)
        else:
            doubtful = bool(names and self.classes)
        if doubtful and not self.label_map:
            log.warning(
                "%s: no class is called %s, so the label's own numbers are used. "
                "Confirm or correct that with %s.",
                source,
                " or ".join(names),
                LABEL_MAP,
            )

    def by_name(self, mask: Mask, source: ImageSource) -> Mask:
        """Keep the structures whose names are known, under their class numbers."""
        mask = self._without_ignored_names(mask)
        targets = {value: self._class_of(name) for value, name in mask.names.items()}
        known = {value: target for value, target in targets.items() if target is not None}
        wanted = [str(key) for key in self.label_map] or list(self.classes.values())
        if not known and mask.stored.any():
            raise InputError(
                f"{source}: its structures ({', '.join(mask.names.values()) or 'unnamed'}) include "
                f"none of the expected names ({', '.join(wanted) or 'none given'}). Give the "
                f"classes these names, or number them with {LABEL_MAP}."
            )
        absent = (set(self.label_map.values()) or set(self.classes)) - {0, *known.values()}
        if absent and len(known) < len(targets):
            log.warning(
                "%s: no structure is named for class %s, and %s went unused.",
                source,
                ", ".join(map(str, sorted(absent))),
                ", ".join(name for value, name in mask.names.items() if value not in known),
            )
        return self._renumbered(mask, known)

    def _without_ignored_names(self, mask: Mask) -> Mask:
        return mask.ignoring(value for value, name in mask.names.items() if self.ignores(name))

    def _white_as_one(self, mask: Mask, source: ImageSource) -> Mask:
        white = mask.stored == 255
        if min(white.shape) > 1 and any(white.all(axis=axes).any() for axes in _PLANES):
            log.warning(
                "%s: the value 255 fills whole slices, and counts as class 1. If it marks "
                "unlabelled voxels, list it under %s; if not, map it to 1 with %s.",
                source,
                IGNORE_LABELS,
                LABEL_MAP,
            )
        return self._renumbered(mask, {255: 1})

    def _named_classes(self) -> list[str]:
        return [name for value, name in self.classes.items() if name != class_name(value)]

    def _class_of(self, name: str) -> int | None:
        numbers = self.label_map or {known: value for value, known in self.classes.items()}
        table = {folded(str(key)): value for key, value in numbers.items()}
        for spelling in (folded(name), without_role(name)):
            if spelling in table:
                return table[spelling]
        numbered = re.fullmatch(r"(?:class_?)?(\d+)", folded(name))
        return int(numbered[1]) if numbered and not self.label_map else None

    def _by_value(self, mask: Mask, source: ImageSource) -> Mask:
        table = {int(key): value for key, value in self.label_map.items()}
        if unlisted := [value for value in mask.values() if value not in table]:
            raise InputError(
                f"{source}: holds the values {unlisted[:20]}, which {LABEL_MAP} does not list. "
                "Map each to its class, to itself to keep it, or to 0 to discard it. "
                f"List one that marks unlabelled voxels under {IGNORE_LABELS}."
            )
        return self._renumbered(mask, table)

    def _renumbered(self, mask: Mask, table: Mapping[int, int]) -> Mask:
        kept = {value: target for value, target in table.items() if target}
        names = {target: mask.names[value] for value, target in kept.items() if value in mask.names}
        if mask.bits:
            structures = ((target, mask.select(value)) for value, target in kept.items())
            joined = Mask.of_structures(structures, mask.grid, names)
            return replace(joined, unlabelled=mask.unlabelled)
        labels = np.zeros_like(mask.stored, dtype=np.min_scalar_type(max([0, *kept.values()])))
        for value, target in kept.items():
            labels[mask.stored == value] = target
        return replace(mask, stored=labels, names=names)
