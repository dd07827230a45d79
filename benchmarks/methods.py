"""Every method, at its defaults, on the four benchmarks: Dice (cases harmed) and seconds.

python benchmarks/methods.py [--methods tsd,auto] [--benchmarks cord] [--precision fp32]
"""

import argparse
from pathlib import Path

from studies import BENCHMARKS, ROOT, case_dice, cell, print_table, run

from medtta.adapter.registry import METHODS
from medtta.config.loading import load_config
from medtta.models.loading import load_model
from medtta.norms import batch_norm_layers

NEED_BATCH_NORM = ("bn", "vptta", "intent")


def runnable(benchmark: str, methods: list[str]) -> list[str]:
    network = load_model(load_config(ROOT / "configs" / f"{benchmark}.yaml").model).network
    return [name for name in methods if batch_norm_layers(network) or name not in NEED_BATCH_NORM]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--benchmarks", default=",".join(BENCHMARKS))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "methods")
    arguments = parser.parse_args()
    methods = list(dict.fromkeys(["source", *arguments.methods.split(",")]))
    benchmarks = arguments.benchmarks.split(",")

    rows = [[f"`{method}`"] for method in methods]
    for benchmark in benchmarks:
        out = arguments.out / arguments.precision / benchmark
        results = run(benchmark, runnable(benchmark, methods), out, precision=arguments.precision)
        dice, seconds = case_dice(results), results.cases.groupby("method")["seconds"].sum()
        for row, method in zip(rows, methods, strict=True):
            row += [cell(dice, method), f"{seconds[method]:.0f}" if method in seconds else ""]
    whole = len(methods) == len(METHODS) and len(benchmarks) == len(BENCHMARKS)
    header = ["Method", *(title for name in benchmarks for title in (name, "s"))]
    print_table(header, rows, "methods" * whole)


if __name__ == "__main__":
    main()
