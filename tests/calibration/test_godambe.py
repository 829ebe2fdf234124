"""Sandwich errors against their formulas for a normal mean, and the faults that they name."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_composite as pmc
from tests.helpers import snapshot

rng = np.random.default_rng(0)
Z = 1 + rng.normal(size=(60, 1)) + rng.normal(0, 0.5, (60, 4))
ERRORS = Z - Z.mean()


def godambe(model=None, **options):
    return pmc.godambe(model, progressbar=False, **options)


def mean_model(z=Z, weight=1.0, clue_axis=1):
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), 1), z, clue_axis=clue_axis)
        pmc.CompositePotential("pool", clue, weights=weight, normalize=False)
    return model


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_a_mean_by_replicate(weight):
    model = mean_model(weight=weight)
    before, fit = snapshot(model), godambe(model)
    squares = (ERRORS.sum(axis=1) ** 2).sum()
    assert fit.estimate["mu"] == pytest.approx(Z.mean())
    assert fit.H.loc["mu", "mu"] == pytest.approx(weight * Z.size)
    assert fit.J.loc["mu", "mu"] == pytest.approx(weight**2 * squares)
    assert fit.se["mu"] == pytest.approx(np.sqrt(squares) / Z.size)
    assert fit.magnitude == pytest.approx(Z.size / squares / weight)
    fitted = -weight * (ERRORS**2 + np.log(2 * np.pi)).sum() / 2
    assert fit.clic == pytest.approx(-2 * fitted + 2 * weight * squares / Z.size)
    assert godambe(model, small_sample=True).J.iloc[0, 0] == pytest.approx(
        weight**2 * squares * 60 / 59
    )
    assert snapshot(model) == before


def test_clusters_of_unequal_size_with_any_labels_in_any_order():
    codes = np.random.default_rng(1).integers(25, size=60)
    truth = np.linalg.norm(np.bincount(codes, ERRORS.sum(axis=1))) / Z.size
    ids = [f"p{i}" for i in range(60)]
    model = mean_model(pd.DataFrame(Z, index=ids))
    shuffled = pd.Series([f"ward {c}" for c in codes], ids, "category").sample(60, random_state=0)
    for clusters in codes, [(c // 5, str(c % 5)) for c in codes], shuffled, {"z": codes}:
        assert godambe(model, clusters=clusters).se["mu"] == pytest.approx(truth)


def test_variables_with_different_rows_need_their_own_labels():
    with pm.Model():
        mu = pm.Flat("mu")
        pm.Normal("a", mu, observed=Z[:, 0])
        pm.Normal("b", mu, observed=Z[:30, 1])
        with pytest.raises(ValueError, match="mapping"):
            godambe()
        fit = godambe(clusters={"a": range(60), "b": range(30)})
    scores = Z[:, 0] - fit.estimate["mu"]
    scores[:30] += Z[:30, 1] - fit.estimate["mu"]
    assert fit.se["mu"] == pytest.approx(np.linalg.norm(scores) / 90)


@pytest.mark.slow
def test_natural_scale_labels_a_simplex_and_a_hyperparameter():
    counts = np.random.default_rng(2).multinomial(8, [0.5, 0.3, 0.2], 50)
    with pm.Model(coords={"face": list("abc")}):
        p = pm.Dirichlet("p", pm.HalfNormal("strength") * np.ones(3), dims="face")
        pm.Multinomial("counts", 8, p, observed=counts)
        fit = godambe()
    assert list(fit.se.index) == ["p[a]", "p[b]", "p[c]"]
    share = counts.mean(axis=0) / 8
    np.testing.assert_allclose(fit.estimate, share, rtol=1e-7)
    np.testing.assert_allclose(fit.naive_se, np.sqrt(share * (1 - share) / 400), rtol=1e-6)
    np.testing.assert_allclose(fit.covariance, np.cov(counts.T / 8, ddof=0) / 50, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-5, 1e6])
def test_units_of_measurement_change_nothing(scale):
    with pm.Model():
        mu, sd = pm.Normal("mu", 0, 10 * scale), pm.HalfNormal("sd", 10 * scale)
        pm.Normal("z", mu, sd, observed=scale * Z)
        fit = godambe()
    spread = np.linalg.norm((ERRORS**2 - Z.var()).sum(axis=1)) / (2 * Z.std())
    truth = np.array([np.linalg.norm(ERRORS.sum(axis=1)), spread]) / Z.size
    np.testing.assert_allclose(fit.se, scale * truth, rtol=1e-5)


def test_one_realisation_by_windows_and_by_neighbours():
    series = Z.ravel()
    model, errors = mean_model(series, clue_axis=0), series - series.mean()
    with pytest.raises(ValueError, match=r"one cluster.*`window`"):
        godambe(model)
    lags = abs(np.subtract.outer(np.arange(240), np.arange(240)))
    rows, columns = (abs(np.subtract.outer(x, x)) for x in np.divmod(np.arange(240), 4))
    for options, kernel in [
        ({"window": 5}, np.maximum(1 - lags / 6, 0)),
        ({"neighbours": pmc.site_pairs(240, max_distance=3)}, lags <= 3),
        ({"window": (0, 2), "grid": (60, 4)}, (rows == 0) * np.maximum(1 - columns / 3, 0)),
        (
            {"window": 1, "grid": (60, 4)},
            np.maximum(1 - rows / 2, 0) * np.maximum(1 - columns / 2, 0),
        ),
    ]:
        assert godambe(model, **options).J.iloc[0, 0] == pytest.approx(errors @ kernel @ errors)


def test_one_realisation_by_simulation():
    def simulate(estimate, rng):
        return {"data": estimate["mu"] + np.repeat(rng.normal(size=60), 4)}

    with pm.Model():
        data = pm.Data("data", Z.ravel())
        clue = pmc.Clue("z", pm.Normal.dist(pm.Flat("mu"), 1), data, clue_axis=0)
        pmc.CompositePotential("pool", clue)
        fit = godambe(simulate=simulate, random_seed=0)
        with pytest.warns(pmc.CompositeWarning, match="errors from 0"):
            godambe(simulate=lambda _, rng: simulate({"mu": 0}, rng), random_seed=0)
        with pytest.raises(ValueError, match=r"pm.Data"):
            godambe(simulate=lambda *_: {"z": Z.ravel()})
    assert abs(fit.se["mu"] - 60**-0.5) < 4 * fit.se_mcse["mu"]
    assert fit.se_mcse["mu"] == pytest.approx(fit.se["mu"] / np.sqrt(2000), rel=0.5)
    np.testing.assert_array_equal(data.get_value(), Z.ravel())


def test_the_user_says_what_each_potential_is():
    with pm.Model():
        mu = pm.Flat("mu")
        pm.Potential("data", -((Z - mu) ** 2) / 2)
        pm.Potential("shrink", -50 * mu**2)
        with pytest.raises(ValueError, match=r"'data', 'shrink'.*potentials="):
            godambe()
        fit = godambe(potentials={"data": "likelihood", "shrink": "prior"})
    assert fit.estimate["mu"] == pytest.approx(Z.mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": ["all"] * 60}, "one cluster"),
        ({"clusters": range(59)}, "each of the 60 replicates"),
        ({"clusters": 5}, "each of the 60 replicates"),
        ({"clusters": [None, *range(59)]}, "missing label"),
        ({"clusters": range(60), "window": 2}, "Give one of them"),
        ({"window": 1.5}, "whole number"),
        ({"window": 1, "grid": (7, 7)}, "60 replicates"),
        ({"neighbours": [[0, 60]]}, "from 0 to 59"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        godambe(mean_model(), **options)


def test_few_clusters_are_a_doubt():
    with pytest.warns(pmc.CompositeWarning, match="6 independent clusters, below 20"):
        assert not godambe(mean_model(), clusters=np.arange(60) // 10).reliable


X = np.linspace(-1, 1, 30)
FAULTS = {
    "boundary.*'p'": lambda: pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=np.zeros(30)),
    "boundary.*'tau'": lambda: pm.Normal(
        "y", 0, (1 + pm.HalfNormal("tau") ** 2) ** 0.5, observed=X
    ),
    "infinity.*'b'": lambda: pm.Bernoulli("y", logit_p=pm.Normal("b") * X, observed=X > 0),
    "singular.*'a', 'b'": lambda: pm.Normal("y", pm.Normal("a") + pm.Normal("b"), observed=X + 1),
    "did not converge": lambda: pm.Uniform("y", -2, pm.LogNormal("top", 1), observed=X),
    "J is not positive": lambda: pm.Normal(
        "y", pm.Normal("a") + pm.Normal("first") * (X == -1), observed=X
    ),
    "'k' is discrete": lambda: pm.Normal("y", pm.Bernoulli("k", 0.5), observed=X),
    "No data": lambda: pm.Normal("a"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pm.Model() as model:
        FAULTS[message]()
    with pytest.raises(ValueError, match=message):
        godambe(model)


def test_clic_table():
    fits = {"shifted": godambe(mean_model(Z * 1.1)), "plain": godambe(mean_model())}
    with pytest.warns(pmc.CompositeWarning, match="different observations"):
        table = pmc.compare_clic(fits)
    assert list(table.index) == ["plain", "shifted"]
    assert table["difference"].tolist() == [0, fits["shifted"].clic - fits["plain"].clic]
    gaps = (1.1**2 - 1) * (ERRORS**2).sum(axis=1)
    assert table.loc["shifted", "difference_se"] == pytest.approx(gaps.std(ddof=1) * 60**0.5)
    with pytest.warns(pmc.CompositeWarning, match="same weights"):
        pmc.compare_clic(fits | {"light": godambe(mean_model(weight=0.25))})
    with pytest.warns(pmc.CompositeWarning, match="same gaps"):
        pmc.compare_clic(fits | {"gaps": godambe(mean_model(np.where(Z > 2, np.nan, Z)))})


def test_clic_warns_of_other_weights_and_not_of_another_layout():
    """Case 41."""
    first, second = (godambe(mean_model(Z[:, :2], weight)) for weight in ([1, 0], [0, 1]))
    with pytest.warns(pmc.CompositeWarning, match="different weights"):
        pmc.compare_clic({"first": first, "second": second})
    with pm.Model() as long:
        pm.StudentT("y", 5, pm.Normal("mu"), observed=Z[::-1].T.ravel())
    assert len(pmc.compare_clic({"wide": godambe(mean_model()), "long": godambe(long)})) == 2


@pytest.mark.parametrize("size", [1, 2])
def test_clic_pairs_clusters_by_label(size):
    frame, wards = pd.DataFrame(Z), pd.Series(np.arange(60) // size)
    shuffled = (1.1 * frame).sample(60, random_state=0)
    fits = {
        name: godambe(mean_model(z), clusters=wards if size > 1 else None)
        for name, z in {"plain": frame, "shifted": shuffled}.items()
    }
    gaps = np.bincount(wards, (1.1**2 - 1) * (ERRORS**2).sum(axis=1))
    with pytest.warns(pmc.CompositeWarning, match="different observations"):
        error = pmc.compare_clic(fits).loc["shifted", "difference_se"]
    assert error == pytest.approx(gaps.std(ddof=1) * len(gaps) ** 0.5)


def test_rows_that_labels_cannot_place_are_refused():
    table = pd.DataFrame({"z": Z[:, 0], "ward": np.arange(60) // 2}).sample(60, random_state=0)
    with pm.Model(coords={"row": range(60)}):
        pm.Normal("z", pm.Flat("mu"), observed=table["z"], dims="row")
        with pytest.raises(ValueError, match="shuffled index"):
            godambe(clusters=table["ward"])
    with pm.Model():
        mu = pm.Flat("mu")
        for name, z in {"a": table["z"], "b": table["z"][::-1]}.items():
            pmc.CompositePotential(f"pool_{name}", pmc.Clue(name, pm.Normal.dist(mu), z))
        with pytest.raises(ValueError, match="same labels in different rows"):
            godambe()


@pytest.mark.slow
def test_simulated_data_may_not_move_a_parameters_limits():
    with pm.Model():
        data = pm.Data("data", Z[:, 0])
        pm.Normal("z", pm.Uniform("mu", data.min(), data.max()), observed=data)
        with pytest.raises(ValueError, match="fixed limits"):
            godambe(simulate=lambda fit, rng: {"data": rng.normal(fit["mu"], 1, 60)})
