"""Reading every scan and label of a site, as a run would."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from medtta.checks.appearance import Appearance
from medtta.checks.findings import Topic
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import survey
from medtta.data.preprocessing.preprocess import Preprocessor
from medtta.names import some_of
from medtta.runs.failures import blamed_on, reading
from medtta.runs.plan.preflight import classes_of
from medtta.runs.plan.setup import Setup


@dataclass
class SiteCheck:
    """Without a `setup`, because the model failed to load, it checks what it still can."""

    topic: Topic
    setup: Setup | None
    preprocess: Preprocessor | None
    classes: Mapping[int, str] | None
    usable: list[Case] = field(default_factory=list)
    appearances: dict[str, Appearance] = field(default_factory=dict)
    _orientations: Counter[str] = field(default_factory=Counter)
    _label_values: dict[str, set[int]] = field(default_factory=dict)

    def run(self, name: str, spec: SiteSpec) -> None:
        with self.topic.catching():
            found = survey(name, spec)
            for problem in found.problems:
                self.topic.add("warning", problem)
            for case in tqdm(found.cases, desc=name, unit="scan", disable=None, leave=False):
                with self.topic.catching(), reading(case.images[0]):
                    self._check_case(case)
            self._check_label_values()
            self._summarise(len(found.cases))

    def _check_case(self, case: Case) -> None:
        volume = case.read_scan()
        if volume.grid.oriented:
            self._orientations[volume.grid.orientation] += 1
        if case.label:
            with self.topic.catching(), reading(case.label):
                label = case.read_label(volume.grid, self.classes)
                self._label_values[case.name] = set(label.values())
        if self.preprocess is None:
            return
        prepared = self.preprocess.prepare(volume)
        self.appearances[case.name] = Appearance.of(prepared)
        if self.setup:
            with blamed_on(case):
                output = self.setup.output(prepared)
            self.usable.append(case)
            with self.topic.catching():
                self.classes = classes_of(self.setup, prepared, output).names

    def _check_label_values(self) -> None:
        if not (self.classes and self._label_values):
            return
        known = set(self.classes)
        present = set().union(*self._label_values.values())
        if strays := [name for name, values in self._label_values.items() if values - known]:
            self.topic.add(
                "problem",
                f"the labels of {some_of(strays)} hold {sorted(present - known)}, but the classes "
                f"are {sorted(known)}. Renumber them with the site's `label_map`.",
            )
        if absent := [name for value, name in self.classes.items() if value not in present]:
            self.topic.add(
                "warning", f"no label holds {some_of(absent)}. Check the site's numbering."
            )

    def _summarise(self, count: int) -> None:
        stored = ", ".join(f"{number} {code}" for code, number in self._orientations.items())
        if self.appearances:
            self.topic.add(
                "ok",
                f"{len(self.appearances)} of {count} scan(s) and {len(self._label_values)} "
                f"label(s) can be read{f'; stored as {stored}' if stored else ''}.",
            )
        if self.setup and len(self._orientations) > 1 and _takes_scans_as_stored(self.setup):
            self.topic.add(
                "warning",
                "the scans are stored in several orientations, and reach the network unturned. "
                "Set `orientation` to that of the training scans.",
            )


def _takes_scans_as_stored(setup: Setup) -> bool:
    config = setup.config
    return (config.preprocess or config.model).orientation == "native"
