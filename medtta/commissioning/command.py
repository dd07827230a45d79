"""`medtta commission`, from the config to each site's folder and report."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from medtta.commissioning.budget import Budget
from medtta.commissioning.candidates import StartingPoint
from medtta.commissioning.choosing import choose
from medtta.commissioning.comparison import Comparison
from medtta.commissioning.export import folder as site_folder
from medtta.commissioning.export.expectations import expectations
from medtta.commissioning.export.folder import CommissionRecord
from medtta.commissioning.export.next_labels import worth_labelling, write_drafts
from medtta.commissioning.export.patient_names import PatientNames
from medtta.commissioning.export.review import Review, expected_table
from medtta.commissioning.fine_tuning import TUNED
from medtta.commissioning.site import SiteScans
from medtta.config.loading import ConfigSource, load_config
from medtta.config.sites import SiteSpec
from medtta.config.study import Config
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.errors import InputError
from medtta.evaluation.tables import write_table
from medtta.models.network import weights_hash
from medtta.runs.failures import memory_explained
from medtta.runs.plan.fingerprints import digest
from medtta.runs.plan.learnt import EVIDENCE, REVIEW, LearntLabels
from medtta.runs.plan.resolving import Plan, resolve_plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Commissioned:
    """What became of one site."""

    config: Path
    report: Path
    record: CommissionRecord
    label_next: list[str]
    """The cases most worth labelling, whose masks are in `to_label/` beside the report."""
    problems: list[str]
    """Scans, labels and methods that could not be used."""

    def __str__(self) -> str:
        record = self.record
        table = replace(expected_table(record.expected_dice), notes=())
        lines = [f"{record.site}: chose {record.chosen}. {record.reason}", "", str(table), ""]
        lines += [f"Label next: {', '.join(self.label_next)}"] * bool(self.label_next)
        return "\n".join([*lines, f"Config: {self.config}", f"Report: {self.report}"])


@dataclass(frozen=True)
class _Order:
    """What is asked for at every site."""

    config: Config
    sites: Mapping[str, SiteSpec]
    out: Path
    steps: int
    keep_aside: int | None
    trust_labels: bool
    patients: PatientNames


@memory_explained()
def commission(
    config: ConfigSource,
    *,
    out: str | Path,
    sites: Mapping[str, str | Path] | None = None,
    minutes: float = 240,
    steps: int = 300,
    keep_aside: int | None = None,
    trust_labels: bool = False,
) -> dict[str, Commissioned]:
    """Choose the best model for each site, fine-tuning it if that helps, and write `out/<site>/`.

    The arguments are the flags of `medtta commission`. Call it again to resume, or to take in
    new scans and labels. Input that makes a whole site unusable raises InputError.
    """
    if not (str(out).strip() and minutes > 0 and steps > 0 and (keep_aside or 0) >= 0):
        raise InputError("Give a folder for --out, and positive --minutes, --steps, --keep-aside.")
    budget = Budget(60 * minutes)
    folders = {name: Path(path).expanduser().absolute() for name, path in (sites or {}).items()}
    loaded = load_config(config, {"sites": folders} if sites else {})
    plan, root = resolve_plan(loaded), Path(out).expanduser().absolute()
    _check_possible(plan, root)
    cohort = {name: find_cases(name, spec) for name, spec in plan.sites.items()}
    start, done = StartingPoint(plan), dict[str, Commissioned]()
    patients = PatientNames(chain(*cohort.values(), start.source_patients))
    order = _Order(loaded, plan.sites, root, steps, keep_aside, trust_labels, patients)
    try:
        with FileLock(order.out / ".work" / "lock", blocking=False):
            for name, cases in cohort.items():
                logger.info("Commissioning %s: %d scan(s).", name, len(cases))
                share = budget.share(1 / (len(cohort) - len(done)))
                done[name] = _commission_site(cases, start, order, share)
    except Timeout as error:
        raise InputError(f"{order.out}: is being commissioned by another process.") from error
    except OSError as error:
        raise InputError(
            f"{error.filename or order.out}: cannot be written ({error.strerror}). "
            "Check the folder's permissions and free space, then run the same command again."
        ) from error
    return done


def _check_possible(plan: Plan, out: Path) -> None:
    if not plan.sites:
        raise InputError("The config has no `sites`. Add one, or give --site NAME=DIR.")
    for name in plan.live_code():
        raise InputError(f"{name} cannot be stored in a folder. Name it as file.py:name.")
    model = plan.setup.model.path.resolve()
    if plan.setup.model.original or LearntLabels.of(model):
        raise InputError(
            f"{model}: was fine-tuned on labels or masks, and could be scored against the same "
            "ones. Commission again from the original config."
        )
    for site in plan.sites:
        if REVIEW.format(site).casefold() in map(str.casefold, plan.sites):
            raise InputError(f"{REVIEW.format(site)} will hold {site}'s report. Rename that site.")
        if model.is_relative_to((out / site).resolve()):
            raise InputError(f"{out / site}: holds the config's own model. Choose another --out.")
        site_folder.check_replaceable(out / site)


def _commission_site(
    cases: Sequence[Case], start: StartingPoint, order: _Order, budget: Budget
) -> Commissioned:
    name, seed = cases[0].site, start.seed
    folder, review, work = order.out / name, order.out / REVIEW.format(name), order.out / ".work"
    site = SiteScans(start.setup, cases, lambda: start.source_signs, order.keep_aside, seed)
    candidates, cache = start.candidates(work / "calibration"), review / ".work"
    daily = order.config.model_dump(mode="json", include={"save", "serve"}, exclude_defaults=True)
    if len(series := order.sites[name].wanted_series) > 1:  # the folder's config has no sites
        daily.setdefault("serve", {}).setdefault("series", list(series))
    settings, staging = {"seeds": [seed]} | daily, cache / "staging"
    # So that a model which cannot be shared is refused before hours of work.
    for candidate in [one for one in candidates if not one.method.built_in] or candidates[:1]:
        site_folder.stage(candidate, settings, order.patients, staging)
    shutil.rmtree(staging)
    trials, source = cache / "trials", start.rehearsal
    comparison = Comparison(site, candidates, source, trials, seed, budget, order.trust_labels)
    comparison.try_the_rest(order.steps)
    evidence = comparison.evidence
    label, reason = choose(evidence, len(comparison.labelled), site.pictures)
    chosen, aside = comparison.finalist(label), comparison.score_kept_aside(label)
    tuned, surveyed = label == TUNED, site.surveyed.values()
    learnt = [str(site.surveyed[case.name].signature) for case in comparison.labelled]
    learnt += [start.source_signatures[case] for case in source[0].cases if tuned]
    record = CommissionRecord(
        site=name,
        chosen=label,
        reason=reason,
        expected_dice=expectations(evidence[evidence["contender"] == label], aside),
        seed=seed,
        steps=comparison.steps * tuned,
        scans_found=len(cases),
        scans_used=len(comparison.cases),
        source_scans_learnt=len(source[0]) * tuned,
        labels_learnt=len(comparison.labelled) * tuned,
        learnt_scans=sorted(learnt) if tuned else [],
        patients_kept_aside=aside["patient"].nunique(),
        original_weights=weights_hash(start.setup.model.network),
        material=digest(sorted((one.scan_digest, one.label_digest) for one in surveyed)),
    )
    site_folder.stage(chosen, settings, order.patients, staging)
    # So that an earlier report is never taken for that of the new folder.
    (report := review / "report.html").unlink(missing_ok=True)
    record = site_folder.move_in(record, staging, folder)
    suggested = worth_labelling(comparison.masks[label], comparison.cases)
    write_drafts(comparison.masks[label], suggested, review / "to_label", cache / "drafts.json")
    write_table(evidence, review / EVIDENCE)
    write_table(aside, review / "kept_aside.csv")
    Review(comparison, record, suggested).write(report, order.config.report.pictures)
    comparison.trials.discard_unused()
    names = [case.name for case in suggested]
    return Commissioned(folder / site_folder.CONFIG, report, record, names, site.problems)
