"""Writes the manifests on which the bundled tissue and mitosis models were trained and tested.

python -m benchmarks.split_cases DATA_DIRECTORY OUTPUT_DIRECTORY

Every third MIDOG++ case of each tumour type, in order of its number, is a test case for every model.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.utils.manifest import read_manifest

COLUMNS = ["image", "label", "mpp", "case", "source", "case_mitosis_count"]
LYMPHOID_ORGANS = ("tonsile", "thymus", "mouse-spleen")
# Red pulp, marrow and the granular layer cannot be labeled from 32 µm of tissue.
AMBIGUOUS_ORGANS = ("human-spleen", "femur", "cerebellum")


def read_rows(manifest):
    rows = read_manifest(manifest, ["image", "mpp", "case"])
    return [row.cells | {"image": row.resolve_path("image").resolve(), "source": row.source} for row in rows]


def split_midog(data_directory):
    """Return the training rows and the test rows. `source` is the tumour type."""
    rows = [row | {"source": row["label"]} for row in read_rows(data_directory / "lymphoma/midog.csv")]
    test_cases = set()
    for source in {row["source"] for row in rows}:
        cases = {row["case"] for row in rows if row["source"] == source}
        test_cases.update(sorted(cases, key=lambda case: int(case.rpartition("-")[2]))[1::3])
    return [[row for row in rows if (row["case"] in test_cases) == is_test] for is_test in (False, True)]


def label_tissue(rows):
    return [
        row
        | {
            "label": "lymphoid"
            if row["source"] == "canine lymphoma" or row["case"].endswith(LYMPHOID_ORGANS)
            else "other"
        }
        for row in rows
        if not row["case"].endswith(AMBIGUOUS_ORGANS)
    ]


def write_phantoms(output_directory):
    """Return rows of synthetic sheets of round nuclei, labeled lymphoid so that the demo gets a class."""
    rows = []
    for index, diameter_um in enumerate(np.linspace(3.5, 10, 14)):
        name = f"phantom-{index}.png"
        Image.fromarray(draw_phantom(256, 0.25, diameter_um, 100 + index).pixels).save(
            output_directory / name
        )
        rows.append(
            {"image": name, "label": "lymphoid", "mpp": 0.25, "case": "phantom", "source": "synthetic"}
        )
    return rows


def main(data_directory, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    training_rows, test_rows = split_midog(data_directory)
    nuclei_rows, consep_rows, monuseg_rows = (
        read_rows(data_directory / f"nuclei/{name}.csv") for name in ("train", "test-consep", "test-monuseg")
    )
    manifests = {
        "midog-train": training_rows,
        "midog-test-lymphoma": [row for row in test_rows if row["source"] == "canine lymphoma"],
        "midog-test-canine": [row for row in test_rows if row["source"].startswith("canine")],
        "tissue-train": label_tissue(training_rows + nuclei_rows) + write_phantoms(output_directory),
        "tissue-test": label_tissue(test_rows + consep_rows + monuseg_rows),
    }
    for name, rows in manifests.items():
        with (output_directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
