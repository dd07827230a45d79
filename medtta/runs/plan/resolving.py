"""A config, resolved once into the parts that the rest of a study reads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from medtta.adapter.base import Adapter
from medtta.adapter.registry import METHODS, method_class
from medtta.config.sites import SiteSpec
from medtta.config.study import Config, Reset, SetupSpec, Sites
from medtta.config.validation import validated
from medtta.data.cohorts.sites import sites_in


@dataclass(frozen=True)
class Method:
    label: str
    name: str
    """What finds its class, in any process: a registered name, or a reference to code."""
    given: dict[str, Any] = field(default_factory=dict, hash=False)
    """Its own settings, over those that the config gives to every method."""
    reset: Reset = "site"
    own_reset: bool = False

    @property
    def kind(self) -> type[Adapter[Any]]:
        return method_class(self.name)

    @property
    def built_in(self) -> bool:
        return self.kind.__module__.startswith("medtta.")

    def settings(self) -> BaseModel:
        return self.kind.parse_settings(self.given, self.label)

    def wanted_calibration(self) -> frozenset[str]:
        return self.kind.wanted_calibration(self.settings())


@dataclass(frozen=True)
class Plan:
    setup: SetupSpec
    methods: list[Method]
    sites: dict[str, SiteSpec]
    seeds: list[int]
    rounds: int
    shuffled: bool

    def assigned_classes(self) -> dict[str, type[Adapter[Any]]]:
        """What this process has put in METHODS, which another would not find by its name."""
        return {m.name: m.kind for m in self.methods if m.name in METHODS and not m.built_in}

    def live_code(self) -> dict[str, object]:
        """The objects that a worker must be sent, each under the name that a message gives it."""
        steps = self.setup.preprocess.intensity if self.setup.preprocess else ()
        functions = [step.function for step in steps if callable(step.function)]
        code: dict[str, object] = {f"The method {n}": c for n, c in self.assigned_classes().items()}
        code |= {f"The intensity function {getattr(f, '__name__', f)}": f for f in functions}
        if self.setup.preprocess and callable(self.setup.preprocess.monai):
            code["The MONAI pipeline"] = self.setup.preprocess.monai
        return code | {
            f"`model.args.{key}`": value
            for key, value in self.setup.model.args.items()
            if callable(value)
        }


def resolve_plan(config: Config) -> Plan:
    sites, reset = config.sites, config.reset or "site"
    if isinstance(sites, Path):
        sites = validated(Sites, sites_in(sites), str(sites)).root
    methods = [
        Method(m.label, m.name, config.settings_of(m), m.reset or reset, m.reset is not None)
        for m in config.expanded_methods()
    ]
    shuffled = config.site_order == "shuffled"
    return Plan(config.setup_spec(), methods, sites, config.seeds, config.rounds, shuffled)
