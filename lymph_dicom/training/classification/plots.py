"""Plots the confusion matrix and the ROC curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lymph_dicom.analyses.common.voting import build_categories
from lymph_dicom.training.classification.delong import compute_auc
from lymph_dicom.training.classification.predictions import Outcomes


def write_plots(by_unit: Mapping[str, Outcomes], classes: Sequence[str], directory: Path) -> list[Path]:
    """Write confusion.png and roc.png in `directory`, with one panel per unit."""
    names = [name.replace("$", r"\$") for name in classes]  # or Matplotlib reads them as formulas
    size = 4 + 0.25 * len(classes)
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for stem, draw in (("confusion", _draw_confusion), ("roc", _draw_roc)):
        figure = Figure((size * len(by_unit) + 0.5, size), layout="constrained")
        panels = figure.subplots(1, len(by_unit), squeeze=False)[0]
        for axes, (unit, outcomes) in zip(panels, by_unit.items(), strict=True):
            draw(axes, outcomes, names)
            axes.set_title(f"Held out, by {unit} (n = {len(outcomes.labels):,})")
        paths.append(directory / f"{stem}.png")
        figure.savefig(paths[-1], dpi=130)
    return paths


def _draw_confusion(axes: Axes, outcomes: Outcomes, names: Sequence[str]) -> None:
    counts = outcomes.confusion if outcomes.confusion[:, -1].any() else outcomes.confusion[:, :-1]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=color)
    axes.set_xticks(range(counts.shape[1]), [*names, "tie"][: counts.shape[1]], rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Verdict", ylabel="Label")


def _draw_roc(axes: Axes, outcomes: Outcomes, names: Sequence[str]) -> None:
    present, categories = np.unique(outcomes.labels), build_categories(names)
    # The curves of two classes mirror each other.
    for label in present[1:] if len(names) == 2 else present:
        positive, score = outcomes.labels == label, outcomes.scores[:, label]
        thresholds = np.append(np.unique(score), np.inf)
        rates = [
            1 - np.searchsorted(np.sort(score[mask]), thresholds) / mask.sum()
            for mask in (~positive, positive)
        ]
        auc, (low, high) = compute_auc(positive.astype(int), np.column_stack([-score, score]))
        legend = f" {names[label]}: {auc:.3f} ({low:.3f} to {high:.3f})"
        axes.plot(*rates, color=np.divide(categories[label].colour, 255), label=legend)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="1 – specificity", ylabel="Sensitivity", aspect="equal")
    axes.legend(loc="lower right", title="AUC (95% interval)", fontsize="small")
