"""How often the 95% interval of a mean change covers the truth, and how wide it is.

python benchmarks/intervals.py
"""

from collections.abc import Iterator

import numpy as np
from scipy import stats
from studies import print_table

from medtta.evaluation.statistics import mean_interval

PATIENTS = (5, 6, 10, 30)
STUDIES = 20_000
POPULATION = 1_000_000


def populations(rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, bool]]:
    """A name, each patient's change, and whether that is in Dice rather than in millimetres."""
    size = POPULATION

    def among(usual: np.ndarray | float, share: float, rare: np.ndarray) -> np.ndarray:
        return np.where(rng.random(size) < share, rare, usual)

    small = rng.normal(0.01, 0.02, size)
    # The interval's form and its two constants were chosen on these.
    yield "Normal, SD 5 *", rng.normal(0.05, 0.05, size), True
    yield "Exponential, mean 5 *", rng.exponential(0.05, size), True
    yield "Lognormal, σ 1, median 5 *", 0.05 * rng.lognormal(0, 1, size), True
    yield "Lognormal, σ 1, in mm *", rng.lognormal(0, 1, size), False
    yield "Half unchanged, half exponential *", among(0, 0.5, rng.exponential(0.1, size)), True
    yield "15% rescued by 30 *", among(small, 0.15, rng.normal(0.3, 0.1, size)), True

    before = rng.beta(5, 1.5, size)
    yield "Normal, SD 1", rng.normal(0.02, 0.01, size), True
    yield "Gamma, shape 2, mean 10", rng.gamma(2, 0.05, size), True
    yield "Gamma, shape 0.5, mean loss 5", -rng.gamma(0.5, 0.1, size), True
    yield "Lognormal, σ 0.6, median loss 10", -0.1 * rng.lognormal(0, 0.6, size), True
    yield "Between two beta-distributed Dice", rng.beta(12, 2, size) - before, True
    yield "A share of the Dice that was lacking", rng.beta(2, 3, size) * (1 - before), True
    yield "70% unchanged, the rest gamma", among(0, 0.3, rng.gamma(2, 0.05, size)), True
    yield "20% rescued by 10 to 30", among(small, 0.2, rng.uniform(0.1, 0.3, size)), True
    yield "5% collapse by 30 to 80", among(small, 0.05, -rng.uniform(0.3, 0.8, size)), True
    yield "20% rescued by 30 to 70", among(small, 0.2, rng.uniform(0.3, 0.7, size)), True
    yield "Exponential, in mm", -rng.exponential(5, size), False
    yield "Lognormal, σ 1.5, in mm", -rng.lognormal(0, 1.5, size), False


def cell(samples: np.ndarray, truth: float, in_dice: bool) -> str:
    """Coverage and median width; then the same for Student's interval."""
    student = stats.ttest_1samp(samples, 0, axis=1).confidence_interval()
    texts = []
    for low, high in (mean_interval(samples, fraction=in_dice), np.nan_to_num(student)):
        covered = 100 * np.mean((low <= truth) & (truth <= high))
        width = np.median(high - low) * (100 if in_dice else 1)
        texts.append(f"{covered:.1f}%, {width:.1f}")
    return "{} ({})".format(*texts)


def main() -> None:
    rng = np.random.default_rng(0)
    rows = [
        [name, *(cell(rng.choice(changes, (STUDIES, n)), changes.mean(), dice) for n in PATIENTS)]
        for name, changes, dice in populations(rng)
    ]
    print_table(["Changes", *(f"{n} patients" for n in PATIENTS)], rows, "intervals")


if __name__ == "__main__":
    main()
