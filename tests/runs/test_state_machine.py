"""Whatever happens to a run's files between resumes, it ends as a fresh run or names the cause."""

import itertools
import shutil

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from tiny_study import Threshold, TinyStudy, outcome

from medtta import InputError

OVERRIDES = {"sites": {"site_a": "site_a"}, "preprocess.intensity": {"function": "steps.py:step"}}
CASES = st.sampled_from(["case_a", "case_b", "case_c", "case_d"])
DAMAGE = st.sampled_from(["remove", "empty", "truncate", "replace"])
OUTPUTS = ["masks/*/*/*", "probabilities/*/*/*", "state/records/*/*/*/*", "state/adapters/*/*/*/*"]


def damage(file, how, others):
    if how == "remove":
        file.unlink()
    elif how == "replace":
        file.write_bytes(next((other for other in others if other != file), file).read_bytes())
    else:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 if how == "truncate" else 0])


class Resuming(RuleBasedStateMachine):
    def __init__(self, study):
        super().__init__()
        self.study = study
        self.causes = set()
        """What a refusal may name."""
        self.good = self.masks()

    def masks(self):
        return {file: file.read_bytes() for file in self.study.out.glob("masks/*/*/*")}

    @rule(case=CASES, seed=st.integers(10, 12))
    def add_or_replace_a_case(self, case, seed):
        self.study.add_case("site_a", case, seed)
        self.causes |= {"the scan", "learnt beforehand"}

    @rule(case=CASES, how=DAMAGE, labels=st.booleans())
    def damage_an_input(self, case, how, labels):
        file = (self.study.label if labels else self.study.scan)("site_a", case)
        if file.exists():
            damage(file, how, sorted(file.parent.iterdir()))
            self.causes |= set() if labels else {case, "the scan"}

    @rule(pattern=st.sampled_from([*OUTPUTS, "*.*"]), index=st.integers(0, 7), how=DAMAGE)
    def damage_an_output(self, pattern, index, how):
        if files := sorted(self.study.out.glob(pattern)):
            file = files[index % len(files)]
            damage(file, how, files)
            self.good.pop(file, None)
            self.causes |= {"edited or replaced", "learnt beforehand"}

    @rule(bias=st.sampled_from([0.25, 0.5]))
    def retrain(self, bias):
        network = Threshold().set_weights(softmax=True)
        network[3].bias.data[1] -= bias
        self.study.save_model(network)
        self.causes.add("the model")

    @rule(gain=st.integers(2, 3))
    def edit_a_neighbour_of_the_function(self, gain):
        (self.study.folder / "gains.py").write_text(f"GAIN = {gain}")
        self.causes.add("a function of `preprocess`")

    @rule(overwrite=st.booleans())
    def resume(self, overwrite):
        try:
            self.study.run(OVERRIDES, overwrite=overwrite)
        except InputError as error:
            refusal = str(error)
        else:
            self.compare_with_a_fresh_run(overwrite)
            return
        assert any(cause in refusal for cause in self.causes), refusal
        assert not overwrite or "--overwrite" not in refusal

    def compare_with_a_fresh_run(self, overwrite):
        fresh = self.study.folder / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        self.study.run(OVERRIDES, out=fresh)
        expected = outcome(fresh)
        assert outcome(self.study.out, only=expected) == expected
        # Only a new model or function is a reason to drop a mask that cannot be made again.
        if not (overwrite and self.causes & {"the model", "a function of `preprocess`"}):
            assert self.good.keys() <= self.masks().keys()
        self.good = self.masks()

    @invariant()
    def no_good_mask_is_lost(self):
        assert self.good.items() <= self.masks().items()

    def teardown(self):
        self.resume(overwrite=False)
        self.no_good_mask_is_lost()
        self.resume(overwrite=True)


def test_a_resumed_run_equals_a_fresh_one_or_names_what_changed(study):
    (study.folder / "gains.py").write_text("GAIN = 1")
    (study.folder / "steps.py").write_text("import gains\nstep = lambda x: x * gains.GAIN")
    study.run(OVERRIDES)
    folders = (study.folder.with_name(str(number)) for number in itertools.count())
    run_state_machine_as_test(
        lambda: Resuming(TinyStudy(shutil.copytree(study.folder, next(folders)))),
        settings=settings(
            max_examples=8,
            stateful_step_count=6,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
