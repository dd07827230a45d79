"""Giving a site's structures the model's class numbers."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from medtta.data.io.mask import Mask
from medtta.data.io.sources import ImageSource
from medtta.errors import InputError
from medtta.names import class_name, folded

log = logging.getLogger(__name__)

_UNNAMED_SEGMENT = re.compile(r"(segment|label)?_?\d*")

LabelMap = Mapping[str, int] | Mapping[int, int]
"""From a label's value, or a structure's name, to a class; 0 discards it."""


@dataclass(frozen=True)
class Numbering:
    classes: Mapping[int, str]
    label_map: LabelMap

    def knows(self, name: str) -> bool:
        return self._class_of(name) is not None

    def apply(self, mask: Mask, source: ImageSource) -> Mask:
        """Renumber a mask whose own numbers may already be the right ones."""
        if self.label_map:
            by_value = all(str(key).isdecimal() for key in self.label_map)
            return self._by_value(mask, source) if by_value else self.by_name(mask, source)
        names = list(mask.names.values())
        telling = [name for name in names if not _UNNAMED_SEGMENT.fullmatch(folded(name))]
        if any(map(self.knows, names)) or (len(telling) > 1 and self._named_classes()):
            return self.by_name(mask, source)
        self.warn_if_taken_on_trust(telling, source)
        if not mask.bits and mask.stored.max() == 255 and 255 not in self.classes:
            return self._renumbered(mask, {255: 1}) if mask.values() == [255] else mask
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
                "Confirm or correct that with the site's `label_map`.",
                source,
                " or ".join(names),
            )

    def by_name(self, mask: Mask, source: ImageSource) -> Mask:
        """Keep the structures whose names are known, under their class numbers."""
        targets = {value: self._class_of(name) for value, name in mask.names.items()}
        known = {value: target for value, target in targets.items() if target is not None}
        wanted = [str(key) for key in self.label_map] or list(self.classes.values())
        if not known:
            raise InputError(
                f"{source}: its structures ({', '.join(mask.names.values()) or 'unnamed'}) include "
                f"none of the expected names ({', '.join(wanted) or 'none given'}). Give the "
                "classes these names, or number them with the site's `label_map`."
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

    def _named_classes(self) -> list[str]:
        return [name for value, name in self.classes.items() if name != class_name(value)]

    def _class_of(self, name: str) -> int | None:
        if self.label_map:
            table = {folded(str(key)): value for key, value in self.label_map.items()}
            return table.get(folded(name))
        table = {folded(known): value for value, known in self.classes.items()}
        numbered = re.fullmatch(r"(?:class_?)?(\d+)", folded(name))
        return table.get(folded(name), int(numbered[1]) if numbered else None)

    def _by_value(self, mask: Mask, source: ImageSource) -> Mask:
        table = {int(key): value for key, value in self.label_map.items()}
        if unlisted := [value for value in mask.values() if value not in table]:
            raise InputError(
                f"{source}: holds the values {unlisted[:20]}, which `label_map` does not list. "
                "Map each to its class, to itself to keep it, or to 0 to discard it."
            )
        return self._renumbered(mask, table)

    def _renumbered(self, mask: Mask, table: Mapping[int, int]) -> Mask:
        kept = {value: target for value, target in table.items() if target}
        names = {target: mask.names[value] for value, target in kept.items() if value in mask.names}
        if mask.bits:
            structures = ((target, mask.select(value)) for value, target in kept.items())
            return Mask.of_structures(structures, mask.grid, names)
        labels = np.zeros_like(mask.stored, dtype=np.min_scalar_type(max(table.values())))
        for value, target in kept.items():
            labels[mask.stored == value] = target
        return replace(mask, stored=labels, names=names)
