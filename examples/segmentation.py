"""
Segmenting an image
===================

Segment a noisy image from filter responses that mostly repeat each other.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import ndimage, stats
from scipy.special import log_softmax

import pymc_composite as pmc

CLASSES, SIDE, COUPLING = 3, 128, 1.0


def scene(seed):
    """Give a map of three classes, and five filters' responses to a noisy picture of it."""
    rng = np.random.default_rng(seed)
    labels = ndimage.gaussian_filter(rng.normal(size=(CLASSES, SIDE, SIDE)), (0, 8, 8)).argmax(0)
    image = labels + rng.normal(0, 1.2, labels.shape)
    filters = [image, ndimage.median_filter(image, 3), ndimage.uniform_filter(image, 3)]
    filters += [ndimage.gaussian_filter(image, sd) for sd in (0.5, 0.8)]
    return labels, np.stack(filters, axis=-1)


def smoothed(log_likelihood, weight):
    graph = pmc.FactorGraph()
    pixels = graph.add_variables("pixel", (SIDE, SIDE), CLASSES)
    graph.add_pool(pixels, log_likelihood, weight, normalize=False)
    graph.add_factors([pixels[:-1], pixels[1:]], COUPLING * np.eye(CLASSES))
    graph.add_factors([pixels[:, :-1], pixels[:, 1:]], COUPLING * np.eye(CLASSES))
    return graph.propagate(tolerance=1e-4, max_iterations=5000).log_marginals["pixel"]


def main():
    # Each filter's response in each class is learned from another scene.
    known, training = scene(0)
    mean, sd = (
        [f(training[known == k], axis=0) for k in range(CLASSES)] for f in (np.mean, np.std)
    )
    labels, responses = scene(1)
    log_likelihood = stats.norm.logpdf(responses[..., None], np.transpose(mean), np.transpose(sd))
    answers = {
        "the raw pixel": log_softmax(log_likelihood[..., 0, :], axis=-1),
        "naive Bayes": pmc.pool(log_likelihood, 1, normalize=False),
        "pooled": pmc.pool(log_likelihood),
        "naive Bayes, propagated": smoothed(log_likelihood, 1),
        "pooled, propagated": smoothed(log_likelihood, 1 / 5),
    }
    scores = {
        name: {
            "accuracy": np.mean(logs.argmax(axis=-1) == labels),
            "log loss": -np.take_along_axis(logs, labels[..., None], -1).mean(),
        }
        for name, logs in answers.items()
    }
    print(table := pd.DataFrame(scores).T.round(3))

    pictures = {"truth": labels} | {name: logs.argmax(axis=-1) for name, logs in answers.items()}
    figure, axes = plt.subplots(2, 3, figsize=(8, 5.6), layout="constrained")
    for ax, (name, picture) in zip(axes.flat, pictures.items(), strict=True):
        ax.imshow(picture)
        ax.set(title=name, xticks=[], yticks=[])
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/segmentation.png")
    return table


if __name__ == "__main__":
    main()
