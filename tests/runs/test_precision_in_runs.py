"""A run's folder never holds two precisions, however its config spelt them."""

import json

import pytest
import torch
from tiny_study import stamps

from medtta import InputError
from medtta.runs.store.changes import Changes


def test_float32_under_either_name_carries_on_and_bfloat16_does_not(study):
    study.configure(
        source={"train": "site_b"}, methods=["tent", "histogram"], sites={"a": "site_a"}
    )
    study.run({"precision": "auto"})
    before = stamps(study.out)
    study.add_case("site_a", "case_d", 9)
    study.run({"precision": "fp32"})
    study.run({"precision": "auto"})
    assert stamps(study.out).items() > before.items()
    with pytest.raises(InputError, match="`precision`: 12 result"):
        study.run({"precision": "bf16"})


@pytest.mark.parametrize(
    ("native", "then", "other"), [(True, "bf16", "auto"), (False, "auto", "bf16")]
)
def test_results_of_the_old_default_carry_on_only_in_the_precision_that_it_chose(
    native, then, other, study, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    with monkeypatch.context() as earlier:
        earlier.setattr(Changes, "find_in_precision", lambda *_: None)
        study.run({"precision": "auto"})
    for file in study.out.glob("state/records/*/*/*/*.json"):
        record = json.loads(file.read_text())
        del record["precision"]
        file.write_text(json.dumps(record))
    before = stamps(study.out)
    study.add_case("site_a", "case_d", 9)
    with pytest.raises(
        InputError, match="`precision: bf16` carries on" if native else "`precision`"
    ):
        study.run({"precision": other})
    study.run({"precision": then})
    assert stamps(study.out).items() > before.items()
