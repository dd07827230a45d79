"""What each part of `tsd` adds, with nothing to steady it, on four benchmarks: Dice (harmed).

python benchmarks/ablations.py [--precision fp32]
"""

import argparse
from pathlib import Path

from studies import BENCHMARKS, ROOT, case_dice, cell, print_table, run

VARIANTS = {
    "whole": {},
    "no-mslc": {"mslc": 0},
    "no-distillation": {"distillation": False},
    "no-entropy-filter": {"entropy_filter": False},
    "no-consistency-filter": {"consistency_filter": False},
    "on-ttn": {"norm": "ttn", "order": "interleaved"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "ablations")
    arguments = parser.parse_args()
    methods = [{"name": "tsd", "label": k, "steady": False, **own} for k, own in VARIANTS.items()]
    dice = {
        name: case_dice(run(name, methods, arguments.out / name, precision=arguments.precision))
        for name in BENCHMARKS
    }
    rows = [[label, *(cell(table, label) for table in dice.values())] for label in VARIANTS]
    print_table(["Variant", *BENCHMARKS], rows, "ablations")


if __name__ == "__main__":
    main()
