import numpy as np
import pandas as pd
import pytest
from scipy import stats

from medtta.errors import InputError
from medtta.evaluation.comparison import dice_table, metrics_table, statistics_table
from medtta.evaluation.statistics import holm, mean_interval, paired_test, summarise
from medtta.names import ALL


def scores(method, dice, site="a", patients=None, structure="gland", **columns):
    names = [f"case{number}" for number in range(len(dice))]
    fixed = {"seed": 0, "round": 1, "detection": "present", "region": False} | columns
    rows = {"method": method, "site": site, "case": names, "patient": patients or names}
    return pd.DataFrame({**rows, "class": structure, "dice": dice, **fixed})


def summary_of(*tables, metric="dice"):
    return summarise(pd.concat(tables, ignore_index=True), metric)


def row(summary, method, site=ALL, structure=ALL):
    return summary.set_index(["method", "site", "class"]).loc[method, site, structure]


def test_overall_dice_averages_classes_then_cases_and_leaves_regions_out():
    summary = summary_of(
        scores("source", [0.9, 0.7], structure="white"),
        scores("source", [0.5, 0.3], structure="grey"),
        scores("source", [1.0, 1.0], structure="cord", region=True),
        scores("source", [0.2], site="b", structure="white"),
        scores("source", [0.4], site="b", structure="grey"),
    )
    assert row(summary, "source").dice == pytest.approx((0.7 + 0.5 + 0.3) / 3)
    assert row(summary, "source", "a").dice == pytest.approx(0.6)
    assert row(summary, "source", "a", "cord").dice == 1


def test_a_patient_with_several_scans_counts_once():
    patients = ["p", "p", "p", "q"]
    summary = summary_of(
        scores("source", [0.5, 0.5, 0.5, 0.5], patients=patients),
        scores("tsd", [0.8, 0.9, 1.0, 0.3], patients=patients),
    )
    tsd = row(summary, "tsd")
    assert (tsd.cases, tsd.patients, tsd.helped, tsd.harmed) == (4, 2, 3, 1)
    assert tsd.dice == pytest.approx(0.75)
    assert (tsd.patient_mean, tsd.patient_median) == pytest.approx((0.6, 0.6))
    assert tsd.patient_sd == pytest.approx(stats.tstd([0.9, 0.3]))
    assert (tsd.difference, tsd.worst_loss) == pytest.approx((0.1, 0.2))
    assert np.isnan(tsd.p) and np.isnan(tsd.ci_low)
    assert tsd.note == "too few patients to test (2)"


def test_equal_patient_names_at_two_sites_are_two_people():
    summary = summary_of(scores("source", [0.5]), scores("source", [0.7], site="b"))
    assert row(summary, "source").patients == 2


def test_a_loss_of_exactly_two_points_is_no_harm():
    summary = summary_of(scores("source", [0.8, 0.8]), scores("tsd", [0.78, 0.779]))
    assert row(summary, "tsd").harmed == 1


def test_seeds_are_averaged_and_only_the_last_round_counts():
    summary = summary_of(
        scores("source", [0.5, 0.5], round=2),
        scores("tsd", [0.0, 0.0]),
        scores("tsd", [0.5, 0.7], round=2),
        scores("tsd", [0.7, 0.9], round=2, seed=1),
    )
    tsd = row(summary, "tsd")
    assert (tsd.cases, tsd.dice, tsd.difference) == pytest.approx((2, 0.7, 0.2))
    assert tsd.seed_sd == pytest.approx(stats.tstd([0.6, 0.8]))


def test_statistics_agree_with_scipy():
    rng = np.random.default_rng(1)
    before = rng.uniform(0.4, 0.8, 19)
    after = {"bn": before + rng.normal(0.01, 0.05, 19), "tsd": before + rng.normal(0.05, 0.05, 19)}
    summary = summary_of(scores("source", before), *(scores(*item) for item in after.items()))
    p = {method: stats.wilcoxon(dice, before).pvalue for method, dice in after.items()}
    assert p["tsd"] < p["bn"]
    assert row(summary, "tsd").p_holm == pytest.approx(2 * p["tsd"])
    assert row(summary, "bn").p_holm == pytest.approx(max(p["bn"], 2 * p["tsd"]))
    for method, dice in after.items():
        result, student = row(summary, method), stats.ttest_rel(dice, before).confidence_interval()
        assert result.p == pytest.approx(p[method])
        assert result.ci_low < student.low < student.high < result.ci_high
        assert result.ci_high - result.ci_low < 1.5 * (student.high - student.low)


@pytest.mark.parametrize("patients", [5, 6, 10, 30])
@pytest.mark.parametrize(
    "population",
    [
        stats.lognorm(1, scale=0.04).rvs(10**4, 0),
        -stats.expon(scale=0.1).rvs(10**4, 0),
        stats.beta(6, 1.5).rvs(10**4, 0) - 0.7,
        np.r_[np.zeros(5000), stats.expon(scale=0.1).rvs(5000, 0)],
        np.r_[stats.norm(0.01, 0.02).rvs(8500, 0), stats.norm(0.2, 0.05).rvs(1500, 0)],
    ],
    ids=["lognormal", "losses", "bounded", "ties", "rescues"],
)
def test_the_interval_covers_the_mean_of_skewed_changes(population, patients):
    samples = np.random.default_rng(0).choice(population, (4000, patients))
    low, high = mean_interval(samples, fraction=True)
    assert np.mean((low <= population.mean()) & (population.mean() <= high)) >= 0.93
    student = 2 * stats.t.isf(0.025, patients - 1) * population.std() / patients**0.5
    assert np.median(high - low) < 2 * student
    first = paired_test(samples[0])
    assert (first.ci_low, first.ci_high) == pytest.approx((low[0], high[0]))


def test_only_fractions_have_a_scale_and_bounds():
    changes = np.array([0.001, 0.002, 0.004, 0.003, 0.01])
    small, large = (paired_test(changes * unit, "hd95_mm") for unit in (1, 1000))
    assert (large.ci_low, large.ci_high) == pytest.approx((1e3 * small.ci_low, 1e3 * small.ci_high))
    # Five patients miss a kind that makes up 45% of all, one time in twenty.
    assert paired_test(changes).ci_high == pytest.approx(0.004 + 0.45 * 0.15, abs=1e-3)
    assert paired_test(changes * 90).ci_high == 1


@pytest.mark.parametrize(("last", "marked"), [(0.2, True), (-0.7, False)])
def test_a_small_p_is_no_clear_change_while_the_interval_holds_zero(last, marked):
    after = 0.7 + np.r_[np.linspace(0.08, 0.12, 14), last]
    summary = summary_of(scores("source", np.full(15, 0.7)), scores("tsd", after))
    tsd = row(summary, "tsd")
    assert tsd.p_holm < 0.05 and (tsd.ci_low > 0) == marked
    assert ("†" in statistics_table(summary).rows[1][7]) == marked


@pytest.mark.parametrize("unchanged", [1, 8, 9, 60, 900])
@pytest.mark.parametrize(
    ("changes", "p"),
    [
        ([0.1], 1),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 2 / 2**5),
        ([0.1] * 5, 2 / 2**5),
        ([0.1] * 38 + [-0.1] * 22, stats.binomtest(38, 60).pvalue),
    ],
)
def test_unchanged_patients_do_not_move_the_p_value(changes, p, unchanged):
    assert paired_test(np.r_[changes, np.zeros(4 + unchanged)]).p == pytest.approx(p)


@pytest.mark.parametrize("seed", range(4))
def test_tied_changes_get_the_p_value_of_trying_every_sign(seed):
    changes = np.random.default_rng(seed).choice([-0.3, -0.1, 0.1, 0.2, 0.3], 14)
    ranks = stats.rankdata(np.abs(changes))
    sums = (np.arange(2**14)[:, None] >> np.arange(14) & 1) @ ranks
    lean = np.abs(np.r_[ranks[changes > 0].sum(), sums] - ranks.sum() / 2)
    assert paired_test(changes).p == pytest.approx(np.mean(lean[1:] >= lean[0]))


def test_holm_steps_down_and_skips_tests_that_were_not_made():
    adjusted = holm([0.04, np.nan, 0.01, 0.03, 0.6, 0.7])
    np.testing.assert_allclose(adjusted, [0.12, np.nan, 0.05, 0.12, 1, 1])


def test_unchanged_scores_get_a_statement():
    test = paired_test(np.zeros(10))
    assert np.isnan(test.p) and test.note == "no patient's score changed"


def test_other_metrics_get_the_same_statistics_while_harm_stays_a_matter_of_dice():
    tables = scores("source", [0.8], hd95_mm=9.0), scores("tsd", [0.5], hd95_mm=4.0)
    tsd = row(summary_of(*tables, metric="hd95_mm"), "tsd")
    assert (tsd.difference, tsd.harmed) == (-5, 1)
    with pytest.raises(InputError, match="dice, hd95_mm"):
        summary_of(*tables, metric="hd")


def test_millimetres_and_voxels_are_never_pooled():
    summary = summary_of(
        scores("source", [0.8], hd95_mm=2.0), scores("source", [0.8], site="b", hd95_voxels=6.0)
    )
    assert row(summary, "source", "a").hd95_mm == 2
    assert row(summary, "source")[["hd95_mm", "hd95_voxels"]].isna().all()
    assert "Only some cases have a spacing" in str(metrics_table(summary))


def test_the_table_puts_source_first_and_marks_means_over_fewer_cases():
    summary = summary_of(
        scores("tsd", [0.9]),
        scores("source", [0.5, 0.7]),
        scores("source", [0.6], site="b"),
        scores("tsd", [0.5], site="b"),
    )
    table = dice_table(summary, ["tsd", "broken", "source"])
    assert table.header == ["method", "a (2)", "b (1)", "all sites (3)", "helped", "harmed"]
    assert table.rows == [
        ["source", "60.0", "60.0", "60.0", "-", "-"],
        ["tsd", "90.0*", "50.0", "70.0*", "1", "1"],
        ["broken", "-", "-", "-", "-", "-"],
    ]
    assert "no score from this method" in str(table)


def test_misses_are_counted_beside_the_means():
    summary = summary_of(scores("source", [0, 0, 1], detection=["missed", "spurious", "absent"]))
    assert metrics_table(summary).rows == [["gland", "33.3", "3", "1", "1"]]


def test_the_statistics_table_says_why_there_is_no_p_value():
    summary = summary_of(scores("source", [0.5, 0.7]), scores("tsd", [0.6, 0.9]))
    assert statistics_table(summary).rows[1] == [
        *["tsd", "a", "gland", "2", "75.0 ± 21.2", "75.0", "+15.0"],
        *["too few patients to test (2)", "2", "0", "0.0"],
    ]
