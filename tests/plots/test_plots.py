"""Plots show the right numbers, on every backend, and keep users' labels as text."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from scipy import stats

import pymc_composite as pmc
from pymc_composite.plots.canvas import shortened

AWKWARD = [r"costs $\frac$ each", "<script>alert(1)</script>", "$$x$$"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def odds_table(labels=AWKWARD):
    columns = {"log_bayes_factor": [0, 1.0, -np.inf], "mcse": [0, 0.1, 0]}
    columns |= {"probability": [0.27, 0.73, 0], "probability_mcse": 0.02}
    return pd.DataFrame(columns | {"reliable": [True, False, True]}, labels)


def normal_draws(mean, sd):
    draws = stats.norm.ppf((np.arange(2000) + 0.5) / 2000, mean, sd).reshape(2, -1)
    return az.from_dict({"posterior": {"mu": draws}})


def own_posteriors():
    tree = normal_draws(0, 1)
    means = pd.Series([0, 0.5, 9], AWKWARD).rename_axis("own_clue").to_xarray()
    tree["clue_posterior"] = tree["posterior"].to_dataset() + means
    tree["clue_stats"] = (means != 0.5).to_dataset(name="reliable")
    return tree


def explanation():
    table = pd.DataFrame([[0, 3.0, 0], [1, 0, 0], [0, 0.6, 0]], AWKWARD, AWKWARD[::-1])
    found = pmc.explain(table, 1, normalize=False)
    typicality = pd.Series([0.5, 0.0, np.nan], found.contributions.index)
    return pmc.Explanation(**vars(found) | {"typicality": typicality, "fits_none": True})


PLOTS = {
    pmc.plot_odds: odds_table,
    pmc.plot_contributions: explanation,
    pmc.plot_weights: lambda: pd.DataFrame(np.eye(3) - 0.1, AWKWARD, AWKWARD),
    pmc.plot_clues: own_posteriors,
    pmc.plot_calibration: lambda: {label: normal_draws(0, 1) for label in AWKWARD},
}


def artists(plot, visual, panel=0):
    return plot.viz[visual].values[panel]


def bar_lengths(plot, panel=0):
    corners = [bar.get_paths()[0].vertices for bar in artists(plot, "bar", panel)]
    return [c[:, 0].min() + c[:, 0].max() for c in sorted(corners, key=lambda c: -c[0, 1])]


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh", "none"])
@pytest.mark.parametrize("function", PLOTS)
def test_labels_stay_text_on_every_backend(function, backend):
    plot = function(PLOTS[function](), backend=backend)
    figure = plot.viz["figure"].item()
    if backend == "matplotlib":
        figure.canvas.draw()  # would fail on the broken fraction
        assert r"costs \$\frac\$ each" in [t.get_text() for t in figure.axes[0].get_yticklabels()]
    elif backend == "plotly":
        assert "&lt;script&gt;alert(1)&lt;/script&gt;" in "".join(figure.layout.yaxis.ticktext)
    elif backend == "bokeh":
        labels = plot.viz["plot"].values.flat[0].yaxis[0].major_label_overrides.values()
        assert "\N{ZERO WIDTH SPACE}$$x$$" in labels
    else:
        assert AWKWARD[0] in artists(plot, "ticklabels")[0]["labels"]


def test_odds_show_two_errors_and_mark_the_doubtful():
    plot = pmc.plot_odds(odds_table())
    assert_allclose(artists(plot, "error_bar")[0].get_xdata()[3:5], [0.8, 1.2])
    assert_allclose(artists(plot, "doubtful")[0].get_offsets(), [[1, -1]])
    assert artists(plot, "note")[0].get_text() == "ruled out"
    assert_allclose(bar_lengths(plot, 1), [0.27, 0.73])


def test_many_hypotheses_keep_legible_ticks():
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(theta, 1), [0.8, 1.4])

    odds = pmc.hypothesis_odds(clues, np.arange(100) / 50, progressbar=False)
    axes = pmc.plot_odds(odds.to_datatree(), sort=True).viz["figure"].item().axes[0]
    assert len(axes.get_yticks()) == 50
    assert axes.get_yticklabels()[0].get_text() == "1.1"
    assert len(artists(pmc.plot_weights(odds), "square")) == 100


def test_small_contributions_share_a_bar_and_all_add_up():
    plot = pmc.plot_contributions(explanation(), max_clues=1)
    assert_allclose(bar_lengths(plot), [3, -0.4, 0, 2.6])


def test_a_square_has_the_area_of_its_weight():
    plot = pmc.plot_weights({"flu": {"temp": 1.0}, "cardiac": {"temp": 0.1, "pressure": 0.9}})
    areas = [np.ptp(s.get_paths()[0].vertices, axis=0).prod() for s in artists(plot, "square")]
    assert_allclose(areas / areas[0], [1, 0.1, 0.9])
    assert_allclose(bar_lengths(pmc.plot_weights({"a": 2, "b": -1})), [2, -1])


def test_intervals_are_the_quantiles_and_a_dissenter_has_its_own_colour():
    plot = pmc.plot_clues(own_posteriors(), ci_prob=0.95, visuals={"dist": False})
    lines = artists(plot, "credible_interval")
    assert_allclose(lines[3].get_xdata(), [9 - 1.96, 9 + 1.96], atol=0.01)
    assert lines[1].get_color() == lines[2].get_color() != lines[3].get_color()
    assert plot.viz["figure"].item().axes[0].get_yticklabels()[2].get_text().endswith("doubt)")
    assert "dist" not in plot.viz


def test_shortened_labels_stay_distinct():
    labels = [f"{'a' * 40}{i}{'z' * 40}" for i in range(3)]
    assert len(set(shortened(labels))) == 3
    assert len(shortened(labels[:1])[0]) == 40


@pytest.mark.parametrize("function", PLOTS)
def test_wrong_input_is_named(function):
    with pytest.raises(TypeError, match=r"Give|real numbers"):
        function("results")
    with pytest.raises(ValueError, match="valid keys"):
        function(PLOTS[function](), visuals={"sparkle": False})


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
@pytest.mark.parametrize("function", PLOTS)
def test_aesthetics_may_be_mapped_to_rows(function, backend):
    dim = {pmc.plot_odds: "hypothesis", pmc.plot_calibration: "fit"}.get(function, "clue")
    plot = function(PLOTS[function](), backend=backend, aes={"color": [dim]})
    assert len(set(plot.aes["color"]["mapping"].values)) >= 3
    with pytest.raises(ValueError, match="valid keys"):
        function(PLOTS[function](), stats={"sparkle": {}})


def test_aes_by_visuals_chooses_the_parts_that_follow_a_mapping():
    mapping = {"aes": {"color": ["hypothesis"]}, "color": ["red", "green", "blue"]}
    plot = pmc.plot_odds(odds_table(), aes_by_visuals={"error_bar": []}, **mapping)
    assert [to_hex(bar.get_facecolor()) for bar in artists(plot, "bar", 1)] == [
        "#ff0000",
        "#008000",
    ]
    assert len({line.get_color() for line in artists(plot, "error_bar")}) == 1


def test_stats_take_options_or_results():
    plot = pmc.plot_odds(odds_table(), stats={"error_bar": {"errors": 3}})
    assert_allclose(artists(plot, "error_bar")[0].get_xdata()[3:5], [0.7, 1.3])
    centres = xr.Dataset({"mu": ("fit", [5.0, 7.0])}, {"fit": ["after", "before"]})
    given = {"credible_interval": {"prob": 0.5}, "point_estimate": centres}
    plot = pmc.plot_calibration([normal_draws(0, 1)] * 2, stats=given)
    assert_allclose(artists(plot, "credible_interval")[0].get_xdata(), [-0.674, 0.674], atol=0.01)
    assert [dot.get_offsets()[0, 0] for dot in artists(plot, "point_estimate")] == [7, 5]


def test_weights_show_their_values_scale_and_null():
    matrix = xr.DataArray(
        [[1, 0.123], [0, 0.5]], dims=("clue", "hypothesis"), attrs={"null": "well"}
    )
    plot = pmc.plot_weights(matrix)
    assert [text.get_text() for text in artists(plot, "value")] == ["1", "0.12", "0.5"]
    assert artists(plot, "title")[0].get_text().startswith("against the null, well")
    shapes = artists(plot, "square")[0], artists(plot, "scale")[0]
    assert_allclose(*(np.ptp(shape.get_paths()[0].vertices, axis=0) for shape in shapes))
    assert artists(plot, "scale")[1].get_text() == "1"


def test_no_edge_of_a_graph_crosses_a_label():
    ax = pmc.plot_graph(pmc.pooling_graph(np.zeros((3, 3)), np.full((3, 2), 1 / 3)))
    ax.figure.canvas.draw()
    assert len({text.get_text() for text in ax.texts}) == len(ax.texts)
    for line in ax.lines:
        path = line.get_transform().transform_path(line.get_path())
        assert not any(path.intersects_bbox(t.get_window_extent(), filled=False) for t in ax.texts)


def field_draws():
    x, y = (axis.ravel()[1:] for axis in np.meshgrid(np.arange(4.0), [10, 12, 14.0]))
    coords = {"$x$": ("site", x), "y": ("site", y), "t": ("site", 0 * x)}
    return xr.DataArray([[x - y, x + y]], coords, ("chain", "draw", "site"))


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh", "none"])
def test_a_map_has_each_sites_mean_and_sd(backend):
    plot = pmc.plot_field(field_draws(), backend=backend)
    pixels = {
        "matplotlib": lambda image: image.get_array().filled(np.nan),
        "plotly": lambda image: image.z,
        "bokeh": lambda image: image.data_source.data["image"][0],
        "none": np.asarray,
    }[backend]
    for panel, wanted in enumerate(np.meshgrid(np.arange(4.0), [10, 12, 14.0])):
        wanted[0, 0] = np.nan
        assert_allclose(pixels(artists(plot, "map", panel)[0]), wanted)


@pytest.mark.parametrize(
    "x", [[0, 1, 2, 4, 7.5], np.geomspace(1, 100, 8), [0, 0, 0.31, 0.31, 1, 1]]
)
def test_a_map_shows_every_place_however_they_are_spaced(x):
    x, y = (axis.ravel() for axis in np.meshgrid(x, np.arange(50.0)))
    values = xr.DataArray(1000 * y + x, {"x": ("site", x), "y": ("site", y)}, ["site"])
    plot = pmc.plot_field(values, backend="none")
    assert plot.viz["plot"].size == 1  # no sd for what has no draws
    assert set(values.to_numpy()) <= set(np.ravel(artists(plot, "map")[0]))


def test_sites_that_would_hide_each_other_are_refused():
    with pytest.raises(ValueError, match="one slice"):
        pmc.plot_field(field_draws(), axes="y")


def test_a_field_along_a_line_and_of_too_many_axes():
    draws = field_draws()
    line = artists(pmc.plot_field(draws[..., 3:7], axes="$x$"), "line")[0]
    assert_allclose(line.get_xydata().T, [np.arange(4)] * 2)
    with pytest.raises(ValueError, match="one or two of those"):
        pmc.plot_field(draws.assign_coords(t=draws["y"]))
    with pytest.raises(ValueError, match="replicate=0"):
        pmc.plot_field(draws.expand_dims(replicate=2))
