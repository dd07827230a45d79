"""Checking a whole config: its model, every scan and label, and each method."""

from pathlib import Path

from medtta.adapter.calibration import Calibration
from medtta.checks.appearance import Appearance, compare
from medtta.checks.findings import Findings, Topic
from medtta.checks.reproduction import check_reproduction
from medtta.checks.sites import SiteCheck
from medtta.config.sites import SiteSpec
from medtta.config.study import Config
from medtta.data.preprocessing.preprocess import Preprocess
from medtta.runs.calibrating import calibration_for
from medtta.runs.plan.methods import wanted_parts
from medtta.runs.plan.preflight import try_methods
from medtta.runs.plan.schedule import Cohort
from medtta.runs.plan.setup import Setup

# Whether a method can run does not depend on how many scans calibrated it.
TRIAL_CALIBRATION_SCANS = 3


def check(config: Config, masks: Path | None = None) -> Findings:
    """Find all that can be found without adapting. `masks` come from the user's own pipeline."""
    findings = Findings()
    setup = _check_model(config, findings.about("Model"))

    def check_site(name: str, spec: SiteSpec, title: str) -> SiteCheck:
        declared = Preprocess(**dict(config.preprocess)) if config.preprocess else None
        preprocess = setup.preprocess if setup else declared
        site = SiteCheck(findings.about(title), setup, preprocess, (setup or config).classes)
        site.run(name, spec)
        return site

    splits = {f"source.{split}": spec for split, spec in config.source or () if spec}
    source = [check_site(name, spec, name) for name, spec in splits.items()]
    sites = {name: check_site(name, spec, f"Site {name}") for name, spec in config.sites.items()}
    if not sites:
        findings.about("Sites").add("warning", "there are none, and `medtta run` needs one.")
    reference = _source_appearance(config, source, findings)
    options = setup.model.options if setup else {}
    depth = len(options.get("patch", ())) == 3 or "context" in options
    checked = [*source, *sites.values()]
    for site in checked:
        if site.appearances:
            compare(site.appearances, reference, site.topic, depth=depth)
    usable = [case for site in checked for case in site.usable]
    cohort = {name: site.usable for name, site in sites.items() if site.usable}
    _check_methods(config, setup, cohort, findings.about("Methods"))
    if masks:
        topic = findings.about("Your masks")
        with topic.catching():
            if setup and usable:
                check_reproduction(setup, usable, masks, topic)
            else:
                topic.add("warning", "not compared, since the model cannot segment any scan yet.")
    return findings


def _check_model(config: Config, topic: Topic) -> Setup | None:
    with topic.catching():
        setup = Setup(config)
        network = setup.model.network
        weights = sum(weight.numel() for weight in network.parameters())
        topic.add("ok", f"{type(network).__name__} loads, with {weights:,} weights.")
        return setup
    return None


def _source_appearance(
    config: Config, source: list[SiteCheck], findings: Findings
) -> Appearance | None:
    if scans := [scan for split in source for scan in split.appearances.values()]:
        return Appearance.typical(scans)
    with findings.about("Methods").catching():
        if config.calibration and "intensity" in (loaded := Calibration.load(config.calibration)):
            return Appearance.calibrated(loaded)
    findings.about("Model").add(
        "warning", "with no `source` or `calibration`, scans cannot be compared with the source's."
    )
    return None


def _check_methods(config: Config, setup: Setup | None, cohort: Cohort, topic: Topic) -> None:
    known = []
    for method in config.methods:
        with topic.catching():
            wanted_parts(config, method)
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
            alone = Setup(config.model_copy(update={"methods": [method]}), setup.model)
            try_methods(alone, cohort, prepared, calibration)
            topic.add("ok", f"{method.label} can run.")
