"""The examples that `make demo` does not run reach what the manual says of them."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _pictures_go_nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def load(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_penguins_from_five_labels_and_from_none():
    scores, rand = load("penguins")["main"](repeats=3)
    assert scores.loc["composite, pairs", "accuracy"] >= 0.9
    assert scores.loc["composite, pairs", "log loss"] <= 0.25
    assert scores.loc["composite, single measures", "accuracy"] >= 0.9
    assert rand >= 0.75


def test_the_clinic_judges_new_patients_as_well_as_the_classifier():
    ours, classifier = load("clinic")["main"]()
    assert ours < classifier + 0.05  # one split, whose difference has an sd of about 0.02


def test_the_nuisance_converges_without_labels():
    example = load("unlabelled")
    table = example["main"]()
    for name, truth in example["TRUTH"].items():
        mean, sd = table[name, "mean"], table[name, "std"]
        assert (abs(mean - truth) < 3 * sd).all()
        assert sd[10_000] < sd[100] / 5


def test_only_the_calibrated_spatial_fit_holds_the_truth():
    errors = {
        k: abs(t["mean"] - t["truth"]) / t["sd"] for k, t in load("spatial")["main"]().items()
    }
    assert errors["calibrated"].max() < 3 < errors["weights 1"].max()


def test_the_field_trial_is_calibrated():
    assert load("field_trial")["main"]()["agree"].all()


def test_pooling_and_propagation_each_improve_the_segmentation():
    table = load("segmentation")["main"]()
    assert table["log loss"].idxmin() == "pooled, propagated"
    assert table.loc["pooled, propagated", "accuracy"] > table.loc["pooled", "accuracy"]


def test_the_registration_holds_the_true_shift():
    example = load("registration")
    table = example["main"]()
    assert table["holds the truth"].all()
    assert table["best shift"].iloc[0] == example["SHIFT"]
    assert (table["shifts in the 95% set"].diff().dropna() > 0).all()


def test_the_pseudo_likelihood_of_an_ising_model_needs_calibrating():
    example = load("ising")
    table = example["main"]()
    assert (abs(table["mean"] - example["COUPLING"]) < 3 * table["sd"]).all()
    assert table.loc["the same, calibrated", "sd"] > table.loc["pseudo-likelihood", "sd"]


def test_pigs_count_as_pigs_by_hand_and_through_bambi():
    table = load("repeated_measures")["main"]()
    assert table.loc["copper", "calibrated"] > 2.5 * table.loc["copper", "plain"]
    assert table["calibrated, Bambi"].tolist() == pytest.approx(
        table["calibrated"].tolist(), rel=0.15
    )


def test_calibration_widens_every_quantile():
    spread = load("quantiles")["main"]()["sd"].unstack()
    assert (spread["calibrated"] > 1.5 * spread["plain"]).all()


def test_the_volcano_is_mapped_from_a_tenth_of_its_heights():
    error, coverage = load("kriging")["main"]()
    assert error < 1.5  # the heights are whole metres, and have an sd of 26
    assert 0.9 < coverage < 0.99


def test_the_calibrated_return_level_holds_the_truth():
    table = load("return_levels")["main"]()
    width, (low, truth, high) = table["high"] - table["low"], table.loc["calibrated"]
    assert abs(truth - (low + high) / 2) < 0.75 * width["calibrated"]  # three errors
    assert width["calibrated"] > 5 * width["weights 1"]


def test_the_loadings_have_the_sandwichs_errors():
    table = load("factor_model")["main"]()
    assert table["sd"].tolist() == pytest.approx(table["sandwich"].tolist(), rel=0.15)
