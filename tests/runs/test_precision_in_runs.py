"""A run goes on only in the precision that it began in, however its config spells that."""

import pytest
from tiny_study import stamps

from medtta import InputError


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
