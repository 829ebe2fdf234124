"""`hypothesis_odds` against closed forms: what it computes, and what it refuses."""

import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_composite as pmc
from pymc_composite._density import program
from pymc_composite.hypotheses import weighted
from tests.conjugate import HYPOTHESES, W, Z, clues, log_bayes_factors, log_evidence
from tests.helpers import assert_moments, assert_within_errors


def odds_of(*args, **options):
    return pmc.hypothesis_odds(*args, **{"random_seed": 0, "progressbar": False} | options)


def assert_right(odds, truth, largest_error=0.03):
    assert odds.reliable.all()
    assert (odds.mcse < largest_error).all()
    assert_within_errors(odds.log_bayes_factor, odds.mcse, truth)


@pytest.fixture(scope="module")
def odds():
    return odds_of(clues, HYPOTHESES, weights=W)


@pytest.mark.parametrize("method", ["bridge", "importance", "smc"])
def test_equation_13(method):
    odds = odds_of(clues, HYPOTHESES, weights=W, prior=[3, 2, 1], method=method)
    truth = log_bayes_factors(HYPOTHESES, W)
    assert_right(odds, truth, largest_error=0.1)
    expected = special.softmax(truth + np.log([3, 2, 1]))
    assert_within_errors(odds.probability, odds.probability_mcse, expected)


def test_maximum_likelihood_ratio():
    odds = odds_of(clues, HYPOTHESES, weights=W, method="max")
    for (label, theta), w in zip(list(HYPOTHESES.items())[1:], W.T, strict=True):
        squares = [((Z - t) ** 2 @ w).sum() for t in (theta, HYPOTHESES["none"])]
        truth = -len(Z) / 2 * np.log(squares[0] / squares[1])
        assert odds.log_bayes_factor.sel(hypothesis=label) == pytest.approx(truth, abs=1e-6)
    assert odds.mcse.isnull().all()
    assert not odds.reliable.any()
    assert "approximate" in repr(odds)


def test_the_null_need_not_come_first():
    odds = odds_of(clues, dict(reversed(HYPOTHESES.items())), null="none", weights=W[:, ::-1])
    assert_right(odds, log_bayes_factors(HYPOTHESES, W)[::-1])


def test_without_nuisance_it_is_exact_on_a_long_grid():
    grid = np.linspace(-2, 2, 1000)
    odds = odds_of(lambda theta: pmc.Clue("z", pm.Normal.dist(theta, 1), Z, clue_axis=1), grid)
    scores = stats.norm.logpdf(Z[..., None], grid).mean(axis=1).sum(axis=0)
    np.testing.assert_allclose(odds.probability, special.softmax(scores), rtol=1e-9)
    assert (odds.mcse == 0).all()
    assert odds.reliable.all()


def test_one_structure_compiles_once(monkeypatch):
    compiled, kernel = [], program.Kernel
    pmc.clear_caches()
    monkeypatch.setattr(program, "Kernel", lambda *args: compiled.append(1) or kernel(*args))
    rng = np.random.default_rng(0)
    many = dict(enumerate([[0.0, 0.0], [0.5, 1.0], *rng.normal(size=(28, 2)).tolist()]))
    weights = rng.dirichlet([1, 1], 29).T
    odds = odds_of(clues, many, weights=weights, method="importance")
    assert_right(odds, log_bayes_factors(many, weights))
    assert len(compiled) == 2  # a batched density, and a gradient


def test_the_same_model_twice():
    odds = odds_of(lambda theta: clues([0.0, 0.0]), ["this", "that"])
    assert_within_errors(odds.log_bayes_factor, odds.mcse, 0)


def far_out(theta):
    return pmc.Clue("z", pm.Normal.dist(0 if theta == 0 else pm.Normal("mu"), 1), 60.0)


def test_branching_on_theta_far_in_the_tails():
    odds = odds_of(far_out, [0, 1])
    assert_right(odds, [0, 899.653426])
    assert odds.log_probability[0] == pytest.approx(-899.65, abs=0.1)
    assert odds.submodel(1)[0].is_empty
    with pytest.warns(pmc.CompositeWarning, match="did not converge"):
        assert not odds_of(far_out, [0, 1], max_iterations=1, method="bridge").reliable[1]


def test_different_families():
    counts = np.array([0, 3, 1, 4])

    def families(theta):
        if theta == "poisson":
            return pmc.Clue("n", pm.Poisson.dist(pm.Exponential("rate", 1)), counts)
        return pmc.Clue("n", pm.NegativeBinomial.dist(n=1, p=pm.Beta("p", 1, 1)), counts)

    poisson = special.gammaln(9) - 9 * np.log(5) - special.gammaln(counts + 1).sum()
    odds = odds_of(families, ["poisson", "geometric"], method="importance")
    assert_right(odds, [0, special.betaln(5, 9) - poisson])


def test_training_data_count_in_full():
    train, z = np.array([0.5, 1.5, 1.0]), 2.5

    def with_training(theta):
        mu = pm.Normal("mu")
        pm.Normal("train", mu, observed=train)
        return pmc.Clue("z", pm.Normal.dist(mu + theta), z)

    odds = odds_of(with_training, [0.0, 2.0], weights=0.5, normalize=False, method="importance")
    scores = stats.norm.logpdf(z, train.sum() / 4 + np.array([0, 2]), np.sqrt(1 / 4 + 2))
    assert_right(odds, scores - scores[0])


@pytest.mark.slow
def test_an_unknown_likelihood_with_zero_weight():
    unknown = {"none": [0.0, 0.0], "first": [0.5, np.nan], "second": [np.nan, 0.6]}

    def separate(theta):
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        return [pmc.Clue(f"z{i}", pm.Normal.dist(theta[i], sd), Z[:, i]) for i in range(2)]

    truth = log_bayes_factors({k: np.nan_to_num(v) for k, v in unknown.items()}, np.eye(2))
    for declare in clues, separate:
        assert_right(odds_of(declare, unknown, weights=np.eye(2), method="importance"), truth)


def test_negative_weights_need_no_nuisance():
    options = {"weights": [1.5, -0.5], "allow_negative": True}
    odds = odds_of(
        lambda t: pmc.Clue("z", pm.Normal.dist(t), [1.0, 3.0], clue_axis=0), [0, 1], **options
    )
    assert odds.log_bayes_factor[1] == pytest.approx(1.5 * 0.5 - 0.5 * 2.5)
    with pytest.raises(ValueError, match=r"Negative weights.*'variance'"):
        odds_of(clues, HYPOTHESES, **options)


def test_target_mcse(odds):
    target = float(odds.mcse.max()) / 2
    closer = odds_of(clues, HYPOTHESES, weights=W, target_mcse=target)
    assert_right(closer, log_bayes_factors(HYPOTHESES, W), largest_error=target)


def own_class_only(theta):
    mu = pm.Normal("mu")
    pm.Normal("train", mu, observed=Z[:, theta])
    return pmc.Clue("z", pm.Normal.dist(mu), 1.0)


def training_that_bears_on_theta(theta):
    mu = pm.Normal("mu", theta)
    pm.Normal("train", mu, observed=Z[:, 0])
    return pmc.Clue("z", pm.Normal.dist(mu), 1.0)


def improper_on_one_side(theta):
    return pmc.Clue("z", pm.Normal.dist(pm.Flat("mu") if theta else 0), 1.0)


@pytest.mark.parametrize(
    ("declare", "options", "message"),
    [
        (lambda t: pmc.Clue("z", pm.Normal.dist(), Z[:, 0] - t), {}, "different observations"),
        (lambda t: pmc.Clue("z", pm.Normal.dist(), [1, np.nan if t else 2]), {}, "or gaps"),
        (lambda t: pmc.Clue(f"z{t}", pm.Normal.dist(), 1.0), {}, "is not returned"),
        (own_class_only, {}, "training data 'train'"),
        (training_that_bears_on_theta, {}, "prior of 'mu' differs"),
        (far_out, {"method": "max", "keep_draws": True}, "no draws to keep"),
        (improper_on_one_side, {}, "'mu' is improper"),
        (improper_on_one_side, {"allow_improper": "mu"}, "does not cancel"),
        (far_out, {"null": 7}, "7"),
        (far_out, {"cores": 0}, "`cores`"),
    ],
)
def test_refusals(declare, options, message):
    with pytest.raises(ValueError, match=message):
        odds_of(declare, [0, 1], **options)


def test_variables_from_outside_are_refused():
    with pm.Model() as model:
        outside = pm.Normal("outside")
        with pytest.raises(ValueError, match="'outside'"):
            odds_of(lambda t: pmc.Clue("z", pm.Normal.dist(outside + t), 1.0), [0, 1])
    assert list(model.named_vars) == ["outside"]


def test_table_and_new_prior(odds):
    assert "weights that sum to 1" in repr(odds)
    assert list(odds.summary().index) == list(HYPOTHESES)
    changed = odds.with_prior({"none": 8, "first": 1, "both": 1})
    expected = special.softmax(odds.log_bayes_factor.values + np.log([8, 1, 1]))
    np.testing.assert_allclose(changed.probability, expected)
    np.testing.assert_allclose(odds.prior, 1 / 3)


def test_draws_of_both_sides(odds):
    sides = odds.submodel("both")
    for label, tree in sides.items():
        squares = ((Z - HYPOTHESES[label]) ** 2 @ W[:, 1]).sum()
        precision = stats.gamma(3 + len(Z) / 2, scale=1 / (2 + squares / 2))
        assert_moments(1 / tree["posterior"]["variance"], *precision.stats())
        assert "variance" in az.summary(tree).index
    kept = odds_of(clues, HYPOTHESES, weights=W, keep_draws=True).submodel("both")
    xr.testing.assert_equal(kept["none"], sides["none"])


@pytest.mark.parametrize("labels", [["a/b", "<ü>", "1"], [(0, 0), (0, 1), (1, "x")], [0, 0.5, "c"]])
def test_netcdf_round_trip(labels, tmp_path):
    hypotheses = dict(zip(labels, HYPOTHESES.values(), strict=True))
    odds = odds_of(clues, hypotheses, weights=W, keep_draws=True)
    odds.to_datatree().to_netcdf(tmp_path / "odds.nc")
    with xr.open_datatree(tmp_path / "odds.nc") as tree:
        assert tree["odds"].attrs["format_version"] == 1
        opened = pmc.HypothesisOdds.from_datatree(tree)
    for copy in opened, pickle.loads(pickle.dumps(odds)):
        assert repr(copy) == repr(odds)
        assert list(copy.summary().index) == labels
        xr.testing.assert_equal(copy.probability_mcse, odds.probability_mcse)
        xr.testing.assert_equal(*(x.submodel(labels[1])[labels[0]] for x in (copy, odds)))


def test_a_later_format_is_refused(odds):
    tree = odds.to_datatree()
    tree["odds"].attrs["format_version"] = 2
    with pytest.raises(ValueError, match="Upgrade"):
        pmc.HypothesisOdds.from_datatree(tree)


def test_each_side_is_the_composite_evidence(odds):
    stored = odds.to_datatree()["odds"].to_dataset().sel(hypothesis="both")
    truth = log_evidence(HYPOTHESES["none"], W[:, 1])
    assert stored["null_log_evidence"] == pytest.approx(truth, abs=0.03)


def test_theta_in_a_prior_shares_one_derivation_and_weights_may_be_data(monkeypatch):
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(pm.Normal("m", theta), 1), [1.0, 2.0], clue_axis=0)

    derived = []
    flatten = weighted.flatten
    monkeypatch.setattr(weighted, "flatten", lambda *args: derived.append(1) or flatten(*args))
    with pm.Model():
        weights = pm.Data("weights", np.array([0.5, 0.5]))
        odds = pmc.hypothesis_odds(
            clues, [0.0, 0.5, 1.0], weights=weights, method="laplace", progressbar=False
        )
    np.testing.assert_allclose(odds.log_bayes_factor, [0, 1.25 / 4, 2 / 4], atol=1e-6)
    assert len(derived) == 1
