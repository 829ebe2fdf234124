"""Draw a factor graph with Matplotlib: variables as circles, and factors as squares.

Nodes are placed in columns by breadth-first search from the first variable, which draws a tree
without crossings and needs no graph library.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from pymc_composite.graphs.graph import FactorGraph

MAX_NODES = 400
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
# Where a label may go, in the order of preference.
_SIDES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)])

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_graph(graph: FactorGraph, *, ax: "Axes | None" = None) -> "Axes":
    """Draw variables as circles and factors as squares, in layers from the first variable.

    Factors that have no name, or that share one, are numbered in the order of `graph.factors()`.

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
    ['L₁', 'L₂', 't[1]', 't[2]', 'y', 'γ₁', 'γ₂', 'θ', 'π']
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
    ax.margins(0.12, 0.18)
    ax.set_axis_off()
    # Labels are sized in points, so lay the figure out and convert the positions to points.
    ax.figure.figure.draw_without_rendering()
    on_page = ax.transData.transform(places) * 72 / ax.figure.dpi
    radii = np.where(np.arange(len(labels)) < count, 10, 5)
    for label, place, offset in zip(
        labels, places, _offsets(on_page, radii, labels, links), strict=True
    ):
        position = {"textcoords": "offset points", "ha": "center", "va": "center"}
        ax.annotate(label, place, offset, parse_math=False, **position)  # type: ignore[arg-type]
    return ax


def _offsets(places: np.ndarray, radii: np.ndarray, labels: list[str], links: list) -> np.ndarray:
    """Place each label on the first side of its node that is clear, or else on the clearest."""
    ends = places[np.array(links, dtype=int).reshape(-1, 2)]
    along = np.linspace(ends[:, 0], ends[:, 1], 60).reshape(-1, 2)
    # Each obstacle is a box: its centre and its half sizes.
    boxes = np.block([[along, 0 * along], [places, radii[:, None], radii[:, None]]])
    offsets = np.zeros(places.shape)
    for i, label in enumerate(labels):
        half = np.array([3.0 * len(label), 5.5])
        options = _SIDES * (half + radii[i] + 2.5)
        room = (abs((places[i] + options)[:, None] - boxes[:, :2]) - boxes[:, 2:] - half).max(
            axis=-1
        )
        offsets[i] = options[np.minimum(room.min(axis=1), 2).argmax()]
        boxes = np.vstack([boxes, [*places[i] + offsets[i], *half]])
    return offsets


def _nodes(graph: FactorGraph) -> tuple[list[str], list[bool], list[tuple[int, int]]]:
    """List the labels (variables, then factors), which variables are shaded, and the edges."""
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
    first = len(labels)
    for name, scope in graph.factors():
        factor = add(name or "f")
        links += [(numbers[key], factor) for key in scope]
    totals, seen = Counter(labels[first:]), Counter[str]()
    for i, name in enumerate(labels[first:], first):
        seen[name] += 1
        if totals[name] > 1 or name == "f":
            labels[i] += str(seen[name]).translate(_SUBSCRIPTS)
    return labels, shaded, links


def _layered(count: int, links: list[tuple[int, int]]) -> np.ndarray:
    """Compute each node's (x, y), where x is its depth in a breadth-first search."""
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
            # Order the next layer by the mean height of each node's parents, to avoid crossings.
            pull = {n: np.mean([places[m][1] for m in around[n] if m in places]) for n in beyond}
            layer = sorted(beyond, key=lambda n, pull=pull: -pull[n])  # type: ignore[misc]
    return np.array([places[node] for node in range(count)], dtype=float).reshape(-1, 2)
