"""Checking a whole config: its model, every scan and label, and each method."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from medtta.adapter.calibration import Calibration
from medtta.checks.appearance import ScanMeasures, compare
from medtta.checks.findings import Findings, Topic
from medtta.checks.labels import check_meaning
from medtta.checks.reproduction import check_reproduction
from medtta.config.sites import SiteSpec
from medtta.config.study import Config, Evaluation, SetupSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import survey
from medtta.evaluation.doubts import check_labelled
from medtta.names import some_of
from medtta.preprocessing.preprocess import Preprocess, Preprocessor
from medtta.runs.calibrating import calibration_for
from medtta.runs.failures import blamed_on, reading
from medtta.runs.plan.learnt import LearntLabels, check_not_learnt
from medtta.runs.plan.preflight import Classes, classes_of, try_method
from medtta.runs.plan.resolving import Plan, resolve_plan
from medtta.runs.plan.schedule import Cohort
from medtta.runs.plan.setup import Setup
from medtta.segmentation import check_reading

# Whether a method can run does not depend on how many scans calibrated it.
TRIAL_CALIBRATION_SCANS = 3


@dataclass
class SiteCheck:
    """Without a `setup`, because the model failed to load, it checks what it still can."""

    topic: Topic
    setup: Setup | None
    preprocess: Preprocessor | None
    classes: Mapping[int, str] | None
    evaluation: Evaluation
    learnt: LearntLabels | None
    """For a site of a commissioned model: the labels that cannot score it."""
    usable: list[Case] = field(default_factory=list)
    appearances: dict[str, ScanMeasures] = field(default_factory=dict)
    _drawn: Classes | None = None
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
            if self._drawn:
                self._drawn.check_file_names(found.cases)
            if self.setup and self._drawn:
                check_meaning(self.setup, self.usable, self._drawn)

    def _check_case(self, case: Case) -> None:
        volume = case.read_scan()
        if volume.grid.oriented:
            self._orientations[volume.grid.orientation] += 1
        if case.label:
            with self.topic.catching(), reading(case.label):
                label = case.read_label(volume.grid, self.classes)
                check_labelled(label, case.label)
                self._label_values[case.name] = set(label.values())
                if self.learnt:
                    check_not_learnt(self.learnt.includes(case.name, volume), case.label)
        if self.preprocess is None:
            return
        prepared = self.preprocess.prepare(volume)
        self.appearances[case.name] = ScanMeasures.of(prepared)
        if self.setup:
            with blamed_on(case):
                check_reading(prepared, self.setup.baseline)
                output = self.setup.output(prepared)
            self.usable.append(case)
            with self.topic.catching():
                self._drawn = classes_of(self.setup, prepared, output)
                self.classes = self._drawn.names
                self.evaluation.check(self.classes)

    def _check_label_values(self) -> None:
        if not (self.classes and self._label_values):
            return
        known = {*self.classes, *(self._drawn.ignored if self._drawn else ())}
        present = set().union(*self._label_values.values())
        if strays := [name for name, values in self._label_values.items() if values - known]:
            self.topic.add(
                "problem",
                f"the labels of {some_of(strays)} hold {sorted(present - known)}, but the classes "
                f"are {sorted(self.classes)}. Renumber them with the site's `label_map` or, if "
                "they mark unlabelled voxels, list them under `ignore_labels`.",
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
        turning = self.setup and (self.setup.spec.preprocess or self.setup.spec.model)
        if turning and turning.orientation == "native" and len(self._orientations) > 1:
            self.topic.add(
                "warning",
                "the scans are stored in several orientations, and reach the network unturned. "
                "Set `orientation` to that of the training scans.",
            )


def check(config: Config, masks: Path | None = None) -> Findings:
    """Find all that can be found without adapting. `masks` come from the user's own pipeline."""
    plan, findings = resolve_plan(config), Findings()
    setup = _check_model(plan.setup, findings.about("Model"))
    declared = Preprocess(**dict(config.preprocess)) if config.preprocess else None
    declared = declared if declared and declared.monai is None else None
    preprocess, classes = (setup.preprocess, setup.classes) if setup else (declared, config.classes)

    def check_site(name: str, spec: SiteSpec, title: str) -> SiteCheck:
        learnt = LearntLabels.of(config.model.path) if setup and name in plan.sites else None
        topic = findings.about(title)
        site = SiteCheck(topic, setup, preprocess, classes, config.evaluation, learnt)
        site.run(name, spec)
        return site

    splits = {f"source.{split}": spec for split, spec in config.source or () if spec}
    source = [check_site(name, spec, name) for name, spec in splits.items()]
    sites = {name: check_site(name, spec, f"Site {name}") for name, spec in plan.sites.items()}
    if not sites:
        findings.about("Sites").add("warning", "there are none, and `medtta run` needs one.")
    reference = _source_appearance(config.calibration, source, findings)
    options = setup.model.options if setup else {}
    depth = len(options.get("patch", ())) == 3 or "context" in options
    checked = [*source, *sites.values()]
    for site in checked:
        if site.appearances:
            compare(site.appearances, reference, site.topic, depth=depth)
    usable = [case for site in checked for case in site.usable]
    cohort = {name: site.usable for name, site in sites.items() if site.usable}
    _check_methods(plan, setup, cohort, findings.about("Methods"))
    if masks:
        topic = findings.about("Your masks")
        with topic.catching():
            if setup and usable:
                check_reproduction(setup, usable, masks, topic)
            else:
                topic.add("warning", "not compared, since the model cannot segment any scan yet.")
    return findings


def _check_model(spec: SetupSpec, topic: Topic) -> Setup | None:
    with topic.catching():
        setup = Setup(spec)
        network = setup.model.network
        weights = sum(weight.numel() for weight in network.parameters())
        topic.add("ok", f"{type(network).__name__} loads, with {weights:,} weights.")
        return setup
    return None


def _source_appearance(
    calibration: Path | None, source: list[SiteCheck], findings: Findings
) -> ScanMeasures | None:
    if scans := [scan for split in source for scan in split.appearances.values()]:
        return ScanMeasures.typical(scans)
    with findings.about("Methods").catching():
        if calibration and "intensity" in (loaded := Calibration.load(calibration)):
            return ScanMeasures.calibrated(loaded)
    findings.about("Model").add(
        "warning", "with no `source` or `calibration`, scans cannot be compared with the source's."
    )
    return None


def _check_methods(plan: Plan, setup: Setup | None, cohort: Cohort, topic: Topic) -> None:
    known = []
    for method in plan.methods:
        with topic.catching():
            method.wanted_calibration()
            known.append(method)
    if not (setup and cohort):
        topic.add("warning", "not tried, since that takes the model and one usable scan of a site.")
        return
    calibration = None
    with topic.catching():
        calibration = calibration_for(setup, known, TRIAL_CALIBRATION_SCANS)
    prepared = setup.read(next(iter(cohort.values()))[0]).prepared
    for method in known:
        with topic.catching():
            try_method(method, setup, calibration, prepared, cohort, plan.rounds)
            topic.add("ok", f"{method.label} can run.")
