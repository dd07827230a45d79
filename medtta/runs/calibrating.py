"""Calibrating from a config: in full for `medtta calibrate`, and as far as a run needs."""

import logging
from collections.abc import Sequence
from pathlib import Path

from medtta.adapter.calibration import Calibration
from medtta.config.study import Config
from medtta.engine.failures import memory_explained
from medtta.errors import InputError
from medtta.runs.execution.misread import check_source_labels
from medtta.runs.plan.fingerprints import Fingerprints, check_unchanged, with_code
from medtta.runs.plan.origin import checked_calibration, with_origin
from medtta.runs.plan.resolving import Method
from medtta.runs.plan.setup import Setup
from medtta.training.calibration import calibrate

logger = logging.getLogger(__name__)

SUFFIX = ".safetensors"


@memory_explained()
def write_calibration(config: Config, path: Path | None = None) -> Path:
    """Measure everything that any method can use. The default place is beside the model."""
    model = config.model.path
    stem = model.name if model.is_dir() else model.stem
    path = path or model.with_name(f"{stem}.calibration{SUFFIX}")
    setup = Setup(config)
    if path.resolve() in (file.resolve() for file in setup.model.files):
        raise InputError(f"{path}: is the model itself. Give --out another name.")
    _measure(setup, parts=None).save(path)
    return path


def calibration_files(
    setup: Setup, methods: Sequence[Method], fingerprints: Fingerprints, caches: Path
) -> tuple[Path, ...]:
    """The files that together serve these methods, measuring only what is not cached."""
    spec, wanted = setup.spec, _wanted(methods)
    if spec.calibration:
        return (spec.calibration,) if _given(spec.calibration, setup, needed=bool(wanted)) else ()
    if not (wanted and spec.source):
        return ()
    cache = caches / with_code(fingerprints.calibration, fingerprints.code_of())
    for file in sorted(cache.glob(f"*{SUFFIX}")):
        try:
            Calibration.load(file)
        except InputError:
            logger.warning("%s: is damaged, and so is measured again.", file)
            file.unlink()
    # Named for the parts that were asked for, since unlabelled scans cannot give them all.
    attempted = {part for file in cache.glob(f"*{SUFFIX}") for part in file.stem.split("+")}
    if missing := sorted(wanted - attempted):
        logger.info("Calibrating on the source scans: %s.", ", ".join(missing))
        measured = _measure(setup, frozenset(missing))
        fingerprints.check_source()
        check_unchanged(fingerprints.reread_files)
        measured.save(cache / ("+".join(missing) + SUFFIX))
    return tuple(sorted(cache.glob(f"*{SUFFIX}")))


def calibration_for(
    setup: Setup, methods: Sequence[Method], most_scans: int | None = None
) -> Calibration | None:
    """The config's calibration or else, in memory only, what these methods need of its source."""
    wanted = _wanted(methods)
    if setup.spec.calibration:
        return _given(setup.spec.calibration, setup, needed=bool(wanted))
    return _measure(setup, wanted, most_scans) if wanted and setup.spec.source else None


def _given(file: Path, setup: Setup, *, needed: bool) -> Calibration | None:
    """Where no method needs it, one that does not fit changes no mask, and so stops nothing."""
    try:
        return checked_calibration(file, setup)
    except InputError as error:
        if needed:
            raise
        logger.warning("%s No method needs it, so Dice is estimated without it.", error)
        return None


def _wanted(methods: Sequence[Method]) -> frozenset[str]:
    return frozenset().union(*(method.wanted_calibration() for method in methods))


def _measure(
    setup: Setup, parts: frozenset[str] | None, most_scans: int | None = None
) -> Calibration:
    hardware = setup.spec.model_dump(include={"device", "precision"})
    model, cases = setup.model, setup.source_cases()[:most_scans]
    setup.probe(cases.cases[0])  # which stops if the network's output is misread
    check_source_labels(setup, cases.cases)
    measured = calibrate(model.network, cases, parts, **hardware, **model.source_options)
    return with_origin(measured, setup, cases.cases[0])
