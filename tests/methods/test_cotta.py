from copy import deepcopy

import pytest
import torch
from plain_maths import BATCHES, PLAIN, Learner, assert_near, every_output, rows
from tiny_networks import OUTPUTS, adapt, calibration_of, tiny

from medtta.quality.perturbations import View


@every_output
def test_the_teacher_predicts_averaging_views_where_the_source_is_unsure(output, monkeypatch):
    monkeypatch.setattr("medtta.methods.cotta.standard_views", lambda _: [View(mirrored=True)])
    channels, kind = OUTPUTS[output]
    source, settings = tiny("batch", channels), {"threshold": 0.8, "teacher_momentum": 0.7}
    adapter = adapt(source, "cotta", output=kind, restore=0, **PLAIN | settings)
    student, teacher = Learner(source), deepcopy(source).requires_grad_(False)
    for batch in BATCHES:
        plain, mirrored = teacher(batch), teacher(batch.flip(-1)).flip(-1)
        plain, mirrored = rows(plain, output), rows(mirrored, output)
        unsure = rows(source(batch), output).amax(2, keepdim=True) < 0.8
        assert unsure.any() and not unsure.all()
        target = torch.where(unsure, (plain + mirrored) / 2, plain)
        assert_near(rows(adapter(batch), output), target, 1e-4)
        student.descend(-(target * rows(student(batch), output).log()).sum(2).mean())
        for slow, fast in zip(teacher.parameters(), student.network.parameters(), strict=True):
            slow.copy_(0.7 * slow + 0.3 * fast.detach())


@pytest.mark.parametrize("rate", [0, 0.01, 0.3, 1])
def test_weights_return_to_the_source_at_the_stated_rate_and_afresh_each_step(rate):
    source = tiny(width=32)
    adapter = adapt(source, "cotta", **PLAIN | {"parameters": "all"}, restore=rate, threshold=1)
    restored = []
    for batch in BATCHES[:2]:
        adapter(batch)
        restored.append(adapter.network.module.body[4].weight == source.body[4].weight)
    for found, p in (
        (restored[0], rate),
        (restored[1], rate),
        (restored[0] & restored[1], rate**2),
    ):
        deviation = (p * (1 - p) / found.numel()) ** 0.5
        assert found.float().mean().item() == pytest.approx(p, abs=4 * deviation + 3e-4)


def test_the_threshold_comes_from_the_calibration_or_the_run_says_that_it_is_fixed():
    measured = calibration_of()["confidence"]["threshold"].item()
    calibrated = adapt(tiny(), "cotta", **PLAIN, threshold=None, calibration=calibration_of())
    stated = adapt(tiny(), "cotta", **PLAIN, threshold=measured)
    assert torch.equal(calibrated(BATCHES[0]), stated(BATCHES[0]))
    assert not calibrated.notes
    assert "threshold is fixed" in adapt(tiny(), "cotta", **PLAIN, threshold=None).notes[0]


def test_flips_are_a_setting():
    first, second = (adapt(tiny(), "cotta", threshold=1, flips=f)(BATCHES[0]) for f in (0, 1))
    assert not torch.allclose(first, second, atol=0.1)


def test_it_reports_the_statistics_that_it_runs_on():
    assert adapt(tiny("instance"), "cotta").settings.norm == "source"
    assert adapt(tiny("batch"), "cotta").settings.norm == "ttn"
