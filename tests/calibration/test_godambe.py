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
    """The plain sandwich. `test_few_clusters.py` has its corrections."""
    return pmc.godambe(model, progressbar=False, **{"small_sample": False} | options)


def mean_model(z=Z, weight=1.0, clue_axis=1, **options):
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), 1), z, clue_axis=clue_axis)
        pmc.CompositePotential("pool", clue, weights=weight, normalize=False, **options)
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
        with pytest.raises(ValueError, match="of their sds from 0"):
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


def test_few_clusters_are_a_doubt_about_the_plain_sandwich():
    with pytest.warns(pmc.CompositeWarning, match="6 independent clusters.*Leave `small_sample`"):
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
    "'k' is discrete": lambda: pm.Normal("y", pm.Bernoulli("k", 0.5), observed=X),
    "No data": lambda: pm.Normal("a"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pm.Model() as model:
        FAULTS[message]()
    with pytest.raises(ValueError, match=message):
        godambe(model)


def test_what_one_replicate_alone_informs_has_no_error():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("first") * (X == -1), observed=X)
    fit = godambe(model)
    assert fit.not_calibrated == ("first",)
    assert np.isnan(fit.se["first"])
    assert fit.se["a"] == pytest.approx(np.linalg.norm(X[1:] - X[1:].mean()) / 29, rel=0.02)


def spread_model(z=Z, sigma=1.0):
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), sigma), z, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
    return model


# Between the log-likelihoods of each row under an sd of 1 and of 2, but for a constant.
GAPS = (1 - 1 / 4) * (ERRORS**2).sum(axis=1)


def test_clic_table():
    fits = {"wide": godambe(spread_model(sigma=2)), "plain": godambe(spread_model())}
    table = pmc.compare_clic(fits)
    assert list(table.index) == ["plain", "wide"]
    assert table["difference"].tolist() == [0, fits["wide"].clic - fits["plain"].clic]
    assert table.loc["wide", "difference_se"] == pytest.approx(GAPS.std(ddof=1) * 60**0.5)


@pytest.mark.parametrize(
    "other",
    [
        lambda: mean_model(Z * 1.1),
        lambda: mean_model(weight=0.25),
        lambda: mean_model(weight=[2, 0, 1, 1]),
        lambda: mean_model(np.where(Z > 2, np.nan, Z)),
        lambda: mean_model(sample_weight=1 + np.arange(60) % 2),
        lambda: mean_model(counts=np.arange(60) > 11),
    ],
)
def test_clic_refuses_other_observations_or_weights(other):
    with pytest.raises(ValueError, match="different observations, or give them different weights"):
        pmc.compare_clic(
            {"plain": godambe(mean_model()), "other": godambe(other(), clusters=range(60))}
        )


def test_a_covariate_of_noise_cannot_win_by_its_gaps():
    noise = np.where(np.arange(60) < 12, np.nan, np.random.default_rng(3).normal(size=60))
    with pm.Model() as model, pytest.warns(pmc.CompositeWarning, match="drop out"):  # noqa: PT031
        dist = pm.Normal.dist(pm.Flat("mu") + pm.Flat("b") * noise)
        pmc.CompositePotential("pool", pmc.Clue("z", dist, Z[:, 0]))
    fits = {"plain": godambe(mean_model(Z[:, :1])), "noise": godambe(model)}
    with pytest.raises(ValueError, match="If a covariate has gaps"):
        pmc.compare_clic(fits)


def test_clic_takes_the_same_observations_in_another_layout():
    with pm.Model() as long:
        pm.StudentT("y", 5, pm.Normal("mu"), observed=Z[::-1].T.ravel())
    with pm.Model() as rows:
        pm.MvNormal("y", pm.Normal("mu") * np.ones(4), np.eye(4), observed=Z)
    fits = {"wide": mean_model(), "long": long, "rows": rows}
    table = pmc.compare_clic({name: godambe(model) for name, model in fits.items()})
    assert table.loc["rows", "clic"] == pytest.approx(table.loc["wide", "clic"])


@pytest.mark.parametrize("size", [1, 2])
def test_clic_pairs_clusters_by_label(size):
    frame, wards = pd.DataFrame(Z), pd.Series(np.arange(60) // size)
    models = {
        "plain": spread_model(frame),
        "wide": spread_model(frame.sample(60, random_state=0), 2),
    }
    fits = {k: godambe(x, clusters=wards if size > 1 else None) for k, x in models.items()}
    gaps = np.bincount(wards, GAPS)
    error = pmc.compare_clic(fits).loc["wide", "difference_se"]
    assert error == pytest.approx(gaps.std(ddof=1) * len(gaps) ** 0.5)


def test_rows_that_labels_cannot_place_are_refused():
    table = pd.DataFrame({"z": Z[:, 0], "ward": np.arange(60) // 2}).sample(60, random_state=0)
    with pm.Model(coords={"row": range(60)}):
        pm.Normal("z", pm.Flat("mu"), observed=table["z"], dims="row")
        with pytest.raises(ValueError, match="shuffled index"):
            godambe(clusters=table["ward"])
    with pytest.raises(ValueError, match=r"unsorted index.*no such labels"):
        godambe(mean_model(), clusters=table["ward"])
    with pytest.raises(ValueError, match=r"unsorted index.*no such labels"):
        mean_model(sample_weight=table["ward"])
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
