import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_composite as pmc

CLUES = ["temp", "pressure", "pulse"]
HYPOTHESES = ["healthy", "infection", "cardiac"]
TABLE = pd.DataFrame(
    np.log([[0.1, 0.6, 0.2], [0.3, 0.2, 0.7], [0.5, 0.4, 0.9]]), index=CLUES, columns=HYPOTHESES
)
MATRIX = pd.DataFrame([[1, 0.1], [0, 0.9], [0, 0]], index=CLUES, columns=HYPOTHESES[1:])


def normalised(values):
    return np.asarray(values) / np.sum(values, axis=-1, keepdims=True)


@pytest.fixture(params=range(8))
def problem(request):
    rng = np.random.default_rng(request.param)
    n, m = rng.integers(2, 7, size=2)
    return rng.normal(0, 2, (n, m)), rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m)), rng


def test_prior_may_enter_before_or_after_pooling(problem):
    log_likelihood, weights, prior, _ = problem
    own_posteriors = np.log(normalised(np.exp(log_likelihood) * prior))
    assert_allclose(
        pmc.pool(own_posteriors, weights), pmc.pool(log_likelihood, weights, prior=prior)
    )


def test_pool_minimises_equation_3(problem):
    log_likelihood, weights, prior, _ = problem
    own_posteriors = normalised(np.exp(log_likelihood) * prior)

    def divergence(logits):
        return weights @ special.rel_entr(special.softmax(logits), own_posteriors).sum(axis=1)

    best = optimize.minimize(divergence, np.zeros(len(prior)), tol=1e-10)
    pooled = pmc.pool(log_likelihood, weights, prior=prior)
    assert divergence(pooled) <= best.fun + 1e-12
    assert_allclose(np.exp(pooled), special.softmax(best.x), atol=1e-4)


@pytest.mark.parametrize("nudge", [0, 1e-13])  # a nudge forces the general route of equation 7
def test_equal_columns_give_equation_1_whatever_the_null(problem, nudge):
    log_likelihood, weights, prior, rng = problem
    m = len(prior)
    matrix = weights[:, None] + nudge * rng.random((len(weights), m - 1))
    expected = normalised(prior * np.prod(np.exp(log_likelihood) ** weights[:, None], axis=0))
    for null in range(m):
        assert_allclose(np.exp(pmc.pool(log_likelihood, matrix, prior=prior, null=null)), expected)


def test_equal_weights_give_naive_bayes_to_the_power_one_over_n(problem):
    log_likelihood = problem[0]
    naive = normalised(np.exp(log_likelihood).prod(axis=0))
    assert_allclose(np.exp(pmc.pool(log_likelihood, 1, normalize=False)), naive)
    assert_allclose(
        np.exp(pmc.pool(log_likelihood)), normalised(naive ** (1 / len(log_likelihood)))
    )


def test_equation_7_by_hand():
    odds = [1, 0.6 / 0.1, (0.2 / 0.1) ** 0.1 * (0.7 / 0.3) ** 0.9]
    result = pmc.pool(TABLE, MATRIX, prior={"cardiac": 0.1, "healthy": 0.7, "infection": 0.2})
    assert list(result.index) == HYPOTHESES
    assert_allclose(np.exp(result), normalised(np.multiply(odds, [0.7, 0.2, 0.1])))


@pytest.mark.parametrize(
    "weights",
    [
        MATRIX.to_numpy().tolist(),
        MATRIX.iloc[::-1, ::-1],
        MATRIX.T,
        MATRIX.astype("Float64"),
        xr.DataArray(MATRIX, dims=["clue", "hypothesis"]).T,
        {"cardiac": {"temp": 0.1, "pressure": 0.9}, "infection": {"temp": 1}},
        {"cardiac": MATRIX["cardiac"][::-1], "infection": [1, 0, 0]},
    ],
)
def test_every_form_of_a_matrix_agrees(weights):
    assert_allclose(pmc.pool(TABLE, weights), pmc.pool(TABLE.to_numpy(), MATRIX.to_numpy()))


def test_projection_is_exact_for_sufficient_clues_and_needs_no_other_likelihood():
    # Hypothesis j shifts coordinate j alone, so that coordinate is sufficient against the null.
    x, means = np.array([1.3, -0.4]), np.array([[0, 0], [2, 0], [0, -1]])
    terms = stats.norm.logpdf(x, means).T
    known = pd.DataFrame(terms, index=["x", "y"], columns=HYPOTHESES, copy=True)
    known.loc["x", "cardiac"] = known.loc["y", "infection"] = np.nan
    result = pmc.pool(known, pmc.Projection({"cardiac": "y", "infection": "x"}))
    assert_allclose(result, special.log_softmax(terms.sum(axis=0)))


def test_labelled_batches_keep_their_labels():
    values = np.random.default_rng(0).normal(size=(2, 3, 3))
    coords = {"case": ["x", "y"], "clue": CLUES, "hypothesis": HYPOTHESES}
    prior = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
    labelled_prior = xr.DataArray(prior, {k: coords[k] for k in ("case", "hypothesis")})
    result = pmc.pool(
        xr.DataArray(values, coords).transpose("hypothesis", "case", "clue"),
        MATRIX,
        prior=labelled_prior[::-1, ::-1].T,
    )
    assert result.dims == ("case", "hypothesis")
    for i, case in enumerate("xy"):
        assert_allclose(result.sel(case=case), pmc.pool(values[i], MATRIX.values, prior=prior[i]))


def test_a_frame_of_priors_goes_by_label():
    coords = {"case": ["x", "y"], "clue": CLUES, "hypothesis": HYPOTHESES}
    prior = pd.DataFrame([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], coords["case"], HYPOTHESES)
    flat = xr.DataArray(np.zeros((2, 3, 3)), coords)
    for given in prior.iloc[::-1, ::-1], prior.reset_index(drop=True):
        assert_allclose(np.exp(pmc.pool(flat, prior=given)), prior)


def test_missing_clues_drop_out_and_the_other_weights_stay():
    row = stats.norm.logpdf(2, [0, 2])
    assert_allclose(np.exp(pmc.pool([row, [np.nan, np.nan]]))[1], 0.731059, atol=1e-6)
    assert_allclose(np.exp(pmc.pool(np.ma.masked_all((2, 2)), prior=[0.3, 0.7])), [0.3, 0.7])


def test_extreme_values_stay_in_log_space():
    assert_allclose(pmc.pool([[-1e5, -2e5], [-np.inf, 0]], [1, 0]), [0, -1e5])
    assert_allclose(np.exp(pmc.pool([[-np.inf, 0, 0], [0, 0, 0]], np.eye(2))), [0, 1, 0])
    assert_allclose(np.exp(pmc.pool([[-np.inf, 0, 0]], [[1, 1]])), [0, 0.5, 0.5])


def test_negative_weights_cancel_a_shared_feature():
    a, b, c = np.random.default_rng(0).normal(size=(3, 4))
    result = pmc.pool([a + b, b + c, b], [1, 1, -1], allow_negative=True)
    assert_allclose(result, special.log_softmax(a + b + c))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"weights": [1, 1, 1]}, "normalize=True.*normalize=False"),
        (TABLE, {"weights": [1, 1, -1]}, "negative.*'pulse'"),
        (TABLE, {"weights": np.ones((3, 3)) / 3}, r"\(3, 3\).*\(3, 2\)"),
        (TABLE, {"weights": {"infection": {"temp": 1}}}, "no entry for 'cardiac'"),
        (TABLE, {"weights": {"tmep": 1}}, "unknown 'tmep'"),
        (TABLE, {"weights": {"temp": 1, "cardiac": 1}}, "mix"),
        (TABLE, {"weights": MATRIX, "null": "cardiac"}, "column for the null"),
        (TABLE, {"weights": pmc.Projection(["temp"])}, "one for each"),
        (TABLE, {"null": "well"}, "'well' is not a hypothesis"),
        (TABLE, {"prior": np.log([0.2, 0.3, 0.5])}, "not their logs"),
        (TABLE, {"prior": [0.5, 0.5]}, "3 hypotheses"),
        (TABLE, {"prior": np.ones((3, 3))}, "prior per case"),
        (TABLE.to_numpy(), {"weights": {1: 0.5, 2: 0.5}}, "ambiguous"),
        ([0.0, 1.0], {}, "clue, hypothesis"),
        ([[0, np.nan]], {}, "Clue 0.*hypothesis 1.*weight 0"),
        ([[0, np.inf]], {}, "log-likelihood inf"),
        ([[-np.inf, -np.inf]], {}, "impossible under every"),
        ([[-np.inf, 0, 0]] * 2, {"weights": np.eye(2)}, "impossible under the null"),
    ],
)
def test_bad_input_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        pmc.pool(table, **options)
