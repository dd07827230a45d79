"""Whether two runs ran a method in the same way, so that they differ only in seeds or sites."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from medtta.evaluation.summary import CASE, last_round
from medtta.names import BASELINE
from medtta.report.results import Digests, Results

_SETUP = ("model", "preprocess", "source", "calibration", "precision", "largest_component")
_ROUNDING = 0.005  # of a case's Dice, between one processor and another


@dataclass(frozen=True, eq=False)
class RunRecipe:
    """How one run made its results."""

    run: Results

    def difference(self, other: "RunRecipe", label: str) -> str:
        """The first thing in which the two differ for this method, or nothing."""
        ours, theirs = self._parts(label), other._parts(label)
        if self.digests and other.digests:
            ours |= self.digests.methods.get(label, {})
            theirs |= other.digests.methods.get(label, {})
        else:
            ours |= self._config()
            theirs |= other._config()
        if changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            return changed[0]
        if not self._has_streams_of(other, label):
            return "the cases that it learnt from"
        if not (self.digests and other.digests):
            return "code that was not recorded" if ".py:" in json.dumps(ours) else ""
        if _differing(self.digests.scans, other.digests.scans):
            return "the scans"
        # No seed changes these, so they show what no digest does, such as a file that code reads.
        return "the unadapted model's scores" if self._scored_otherwise(other) else ""

    def other_labels(self, other: "RunRecipe") -> list[str]:
        """The cases whose label files differ, unless the scores show that they say the same."""
        if not (self.digests and other.digests):
            return []
        changed = _differing(self.digests.labels, other.digests.labels)
        return sorted(changed & self._scored_otherwise(other))

    @cached_property
    def digests(self) -> Digests | None:
        """Up to 0.2.0 they were only in the records under state/, which may be gone."""
        if self.run.provenance.digests:
            return self.run.provenance.digests
        found = Digests()
        for file in self.run.folder.glob("state/records/last/*/*/*.json"):
            with suppress(OSError, ValueError, LookupError):
                record = json.loads(file.read_bytes())
                (lane, *case, _), inputs = record["slot"], record["inputs"]
                found.scans["/".join(case)] = inputs.pop("the scan")
                del inputs["the seed"]
                label = lane if lane in self.run.methods else lane.rpartition(".seed")[0]
                found.methods[label] = inputs | record.get("code", {})
        return found if found.methods else None

    def _parts(self, label: str) -> dict[str, Any]:
        made = self.run.provenance
        parts: dict[str, Any] = {
            "the weights": made.checkpoint_hash,
            "its settings": made.settings.get(label),
        }
        if label != BASELINE:  # whose scores show whether a version changed it
            own = self.run.cases[self.run.cases["method"] == label]
            versions = own["version"].dropna() if "version" in own else [made.versions["medtta"]]
            parts["the version of medtta"] = sorted(set(versions))
        if self._reset(label) == "never":
            parts |= {f"`{key}`": made.config.get(key) for key in ("rounds", "site_order")}
        return parts

    def _config(self) -> dict[str, Any]:
        config = self.run.provenance.config
        own = [method for method in config.get("methods", ()) if ":" in method["name"]]
        return {f"`{key}`": config.get(key) for key in _SETUP} | {"`methods`": own}

    def _reset(self, label: str) -> str:
        return str(self.run.provenance.settings.get(label, {}).get("reset", "case"))

    def _has_streams_of(self, other: "RunRecipe", label: str) -> bool:
        """A method that learns is another experiment once a case, even unlabelled, is added."""
        ours, theirs = self._streams(label), other._streams(label)
        shared = ours.keys() & theirs.keys()
        if self._reset(label) == "never" and shared:
            return list(ours.items()) == list(theirs.items())
        return self._reset(label) == "case" or all(ours[site] == theirs[site] for site in shared)

    def _streams(self, label: str) -> dict[str, list[str]]:
        cases = self.run.cases
        seen = cases[(cases["method"] == label) & (cases["status"] != "failed")]
        made = set(zip(seen["site"], seen["case"], strict=True))
        return {
            site: [case.name for case in listed if (site, case.name) in made]
            for site, listed in self.run.provenance.cases.items()
        }

    def _scored_otherwise(self, other: "RunRecipe") -> set[str]:
        gaps = (self._unadapted - other._unadapted).abs()
        return {f"{site}/{case}" for site, case, _ in gaps.index[gaps > _ROUNDING]}

    @cached_property
    def _unadapted(self) -> pd.Series:
        scores = last_round(self.run.scores)
        return scores[scores["method"] == BASELINE].groupby([*CASE, "class"])["dice"].mean()


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> set[str]:
    return {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
