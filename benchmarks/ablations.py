"""What each part of `tsd` or `auto` adds, on the four benchmarks: Dice (cases harmed).

python benchmarks/ablations.py tsd
python benchmarks/ablations.py auto [--precision fp32]
"""

import argparse
from pathlib import Path

import pandas as pd
from studies import BENCHMARKS, ROOT, case_dice, cell, print_table, run

VARIANTS = {
    "tsd": {
        "default": {},
        "no-mslc": {"mslc": 0},
        "no-distillation": {"distillation": False},
        "no-entropy-filter": {"entropy_filter": False},
        "no-consistency-filter": {"consistency_filter": False},
        "on-ttn": {"norm": "ttn", "order": "interleaved"},
    },
    "auto": {
        "default": {},
        "no-gate": {"gate": False},
        "no-guard": {"guard": False},
        "no-mixing": {"mix": 0},
        "no-pooling": {"pooling": 0},
        "mix-0.5": {"mix": 0.5},
        "penalty-0.01": {"penalty": 0.01},
        "penalty-1": {"penalty": 1},
    },
}


def leave_one_out(dice: dict[str, pd.DataFrame]) -> None:
    """Choose among the guarded, gated variants on three benchmarks, and score on the fourth."""
    means = pd.DataFrame({name: table.mean() for name, table in dice.items()})
    means = means.drop(["source", "no-gate", "no-guard"])
    chosen = {name: means.drop(columns=name).mean(axis=1).idxmax() for name in dice}
    rows = [[name, variant, cell(dice[name], variant)] for name, variant in chosen.items()]
    print_table(["Left out", "Best on the other three", "Its Dice here"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=VARIANTS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "ablations")
    arguments = parser.parse_args()
    variants, out = VARIANTS[arguments.method], arguments.out / arguments.method
    methods = [{"name": arguments.method, "label": label, **own} for label, own in variants.items()]
    dice = {
        name: case_dice(run(name, methods, out / name, precision=arguments.precision))
        for name in BENCHMARKS
    }
    rows = [[label, *(cell(table, label) for table in dice.values())] for label in variants]
    print_table([arguments.method, *BENCHMARKS], rows)
    if arguments.method == "auto":
        leave_one_out(dice)


if __name__ == "__main__":
    main()
