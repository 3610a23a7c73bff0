from benchmarks.harness import Median, alternate, markdown
from benchmarks.workloads import LONG, SOLO, lead


def table_of(*samples):
    rounds = iter(samples)
    results = alternate({"engine": lambda: {"rate": next(rounds)}}, len(samples))
    return markdown(results, {"rate": "Rate"})


def test_a_table_shows_the_median_and_the_range():
    assert "| engine | 250 (9.5 to 1,200) |" in table_of(1200, 9.5, 250)


def test_a_single_round_has_no_range():
    assert "| engine | 250 |" in table_of(250)


def test_the_lead_is_over_the_best_of_each_round():
    ours, first, second = (
        {SOLO: Median(samples), LONG: Median(samples)} for samples in ([8, 8], [4, 1], [2, 16])
    )
    assert lead(SOLO, ours, [first, second]).samples == (2, 0.5)
    assert lead(LONG, ours, [first, second]).samples == (0.25, 0.125)
