"""A factor graph as circles and squares."""

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from pymc_composite.graphs import FactorGraph

MAX_NODES = 400

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_graph(graph: FactorGraph, *, ax: "Axes | None" = None) -> "Axes":
    """Draw variables as circles and factors as squares, in layers from the first variable.

    Parameters
    ----------
    graph : FactorGraph
        Of at most 400 variables and factors. Variables with a single state are shaded.
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmc.plot_graph(pmc.pooling_graph(np.log([0.1, 0.3, 0.6])))
    >>> sorted({text.get_text() for text in ax.texts})
    ['L', 't[1]', 't[2]', 'y', 'γ', 'θ', 'π']
    """
    import matplotlib.pyplot as plt  # slow to import, and it would choose a backend

    labels, shaded, links = _nodes(graph)
    places = _layered(len(labels), links)
    if ax is None:
        width, height = np.ptp(places, axis=0)
        ax = plt.subplots(figsize=(1.5 + 1.1 * width, 1.2 + 0.65 * height), layout="constrained")[1]
    for link in links:
        ax.plot(*places[list(link)].T, color="0.6", linewidth=1, zorder=1)
    count = len(shaded)
    colours = ["0.8" if known else "white" for known in shaded]
    ax.scatter(
        places[:count].T[0], places[:count].T[1], s=330, c=colours, edgecolors="black", zorder=2
    )
    ax.scatter(places[count:].T[0], places[count:].T[1], s=70, c="black", marker="s", zorder=2)
    for i, (label, place) in enumerate(zip(labels, places, strict=True)):
        lift = (0, 12 if i < count else 7)
        ax.annotate(label, place, lift, textcoords="offset points", ha="center", parse_math=False)
    ax.margins(0.12, 0.15)
    ax.set_axis_off()
    return ax


def _nodes(graph: FactorGraph) -> tuple[list[str], list[bool], list[tuple[int, int]]]:
    """Give the labels of the variables and then of the factors, and the links between them."""
    numbers: dict[Hashable, int] = {}
    labels: list[str] = []
    shaded, links = [], []

    def add(label: str) -> int:
        if len(labels) == MAX_NODES:
            raise ValueError(f"{graph!r} has over {MAX_NODES} nodes. Draw a smaller one like it.")
        labels.append(label)
        return len(labels) - 1

    for name, group in graph.variables.items():
        for cell in np.ndindex(group.shape):
            numbers[(name, *cell) if cell else name] = add(f"{name}{list(cell) if cell else ''}")
            shaded.append(len(group.states) == 1)
    for name, scope in graph.factors():
        factor = add(name or "")
        links += [(numbers[key], factor) for key in scope]
    return labels, shaded, links


def _layered(count: int, links: list[tuple[int, int]]) -> np.ndarray:
    around = defaultdict(list)
    for a, b in links:
        around[a].append(b)
        around[b].append(a)
    places: dict[int, tuple[float, float]] = {}
    left = 0
    for root in range(count):
        layer = [] if root in places else [root]
        while layer:
            places |= {node: (left, (len(layer) - 1) / 2 - i) for i, node in enumerate(layer)}
            left += 1
            beyond = dict.fromkeys(n for node in layer for n in around[node] if n not in places)
            # Each goes near the nodes that lead to it, so that few lines cross.
            pull = {n: np.mean([places[m][1] for m in around[n] if m in places]) for n in beyond}
            layer = sorted(beyond, key=lambda n, pull=pull: -pull[n])  # type: ignore[misc]
    return np.array([places[node] for node in range(count)], dtype=float).reshape(-1, 2)
