"""Plot how much each clue adds to one case's log odds between two hypotheses.

The pooled log odds are the prior log odds plus one term for each clue, so bars show which clues
decided the case. A second panel shows each clue's typicality, the chance of a value as extreme
under the winning hypothesis, which reveals a case that fits none of them.
"""

from typing import Any

import numpy as np
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection

from pymc_composite.errors import require_count
from pymc_composite.plots.canvas import (
    AesByVisuals,
    Canvas,
    PlotOptions,
    Stats,
    Visuals,
    label_of,
    read_stats,
    shortened,
)
from pymc_composite.pooling.learning.explanation import Explanation

_VISUALS = ("bar", "typicality", "ref_line", "note")
_LEAST_SHOWN = 1e-6


def plot_contributions(
    explanation: Explanation,
    *,
    max_clues: int = 30,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each clue's part of the log odds between two hypotheses, and its typicality if known.

    Parameters
    ----------
    explanation : Explanation
        From `explain` or `CompositeClassifier.explain`.
    max_clues : int, default 30
        The smaller contributions share one bar, with the typicality of the oddest among them.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``clue`` and ``panel``.
    visuals : mapping, optional
        Styles, or False to hide: ``bar``, ``typicality``, ``ref_line``, ``note``, ``title``,
        ``xlabel``, ``ticklabels``.
    stats : mapping, optional
        ``{"typicality": {"threshold": 0.01}}`` is where a clue is marked as unusual.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> plot = pmc.plot_contributions(pmc.explain([[0.0, 3.0], [1.0, 0.0]]))
    """
    if not isinstance(explanation, Explanation):
        raise TypeError("Give what `pmc.explain` or `CompositeClassifier.explain` returns.")
    require_count(max_clues, "max_clues", 1)
    table = explanation.summary()
    table.index = label_of(labeller, "clue", table.index)
    largest = table["contribution"].abs().rank(method="first", ascending=False) <= max_clues
    table, rest = table[largest].copy(), table[~largest]
    if len(rest):
        table.loc[f"({len(rest)} others)"] = rest.min()
        table.iloc[-1, 0] = rest["contribution"].sum()

    rows = [*table.index, "(prior)", "(total)"]
    panels = list(table.columns)
    unusual = read_stats(stats, typicality={"threshold": 0.01})["typicality"]["threshold"]
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(panels, "clue", rows, _VISUALS, options, panel_width=3.4, margin=1.2)
    values = np.r_[table["contribution"], explanation.prior_log_odds, explanation.log_odds]
    finite, is_clue = np.isfinite(values), np.arange(len(rows)) < len(table)
    for colour, chosen in {
        "C0": is_clue & (values >= 0),
        "C1": is_clue & (values < 0),
        "B2": ~is_clue,
    }.items():
        canvas.bars("bar", 0, values[chosen & finite], canvas.y[chosen & finite], color=colour)
    for value, at in zip(values[~finite], canvas.y[~finite], strict=True):
        canvas.draw("note", "text", 0, 0, at, f" {value:+}", horizontal_align="left")
    canvas.draw("ref_line", "vline", 0, 0, color="B3", width=1)
    names = shortened(label_of(labeller, "hypothesis", explanation.between), 30)
    canvas.draw("title", "title", 0, canvas.as_text("for {}\nagainst {}".format(*names)), size=11)
    canvas.draw("xlabel", "xlabel", 0, "contribution to the log odds")
    if "typicality" in table:
        (winner,) = label_of(labeller, "hypothesis", [explanation.probability.idxmax()])
        title = f"under {shortened([winner], 30)[0]}"
        title += "\nThe case fits no hypothesis." if explanation.fits_none else ""
        canvas.draw("title", "title", 1, canvas.as_text(title), size=11)
        _draw_typicality(canvas, table["typicality"].to_numpy(), unusual)
    return canvas.collection


def _draw_typicality(canvas: Canvas, typicality: np.ndarray, unusual: float) -> None:
    """Draw the second panel on a log scale, with values below `unusual` highlighted."""
    x, y = np.log10(np.maximum(typicality, _LEAST_SHOWN)), canvas.y[: len(typicality)]
    for colour, chosen in {"B2": typicality >= unusual, "C3": typicality < unusual}.items():
        canvas.segments("typicality", 1, x[chosen], 0, y[chosen], color=colour, width=1)
        canvas.points("typicality", 1, x[chosen], y[chosen], color=colour, size=25)
    canvas.draw("ref_line", "vline", 1, np.log10(unusual), color="B3", width=1, linestyle="C1")
    canvas.draw("ticklabels", "xticks", 1, [-6, -4, -2, 0], ["≤ 1e-6", "0.0001", "0.01", "1"])
    canvas.backend.xlim((-6.4, 0.2), canvas.targets[1])
    canvas.draw("xlabel", "xlabel", 1, "typicality: chance of a value as extreme")
