"""The size verdict on real lymphoid tissue and on simulated sections, for each candidate vote rule.

python -m benchmarks.plausibility [--model DIRECTORY]

No image has a pathologist's size class, so the real data check plausibility, not accuracy.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np

import lymph_dicom
from benchmarks.mosaics import tile_images
from lymph_dicom.analyses.nuclear_size import classification
from lymph_dicom.analyses.nuclear_size.classification import CLASSES, EXCLUDED, MIN_NUCLEUS_COUNT
from lymph_dicom.analyses.nuclear_size.profile import BUILT_IN_PROFILES, VoteRule
from lymph_dicom.result import INDETERMINATE
from lymph_dicom.slides.image_reader import ImageReader, read_image
from lymph_dicom.utils.manifest import read_manifest
from tests.support.environment import require_test_data

THRESHOLDS = BUILT_IN_PROFILES["default"].species["dog"]
VERDICTS = (*CLASSES, INDETERMINATE)
CROP_PX, CROP_MARGIN_PX = 128, 20  # a centroid nearer to a crop's edge may be of a cut nucleus
MOSAIC_PATCH_COUNT, FOCUS_UM, FOCUS_SCALE = 256, 550, 1.6
SECTION_UM = 3
SPHERE_DIAMETERS_UM = {"small": 4.6, "intermediate": 5.9, "large": 8.0}
# The neoplastic class, and the fraction of all cells that another population makes up.
MIXTURES = [
    ("small", "large", 0.0),
    ("small", "large", 0.1),
    ("small", "large", 0.15),
    ("small", "large", 0.2),
    ("intermediate", "small", 0.0),
    ("intermediate", "small", 0.4),
    ("intermediate", "small", 0.5),
    ("large", "small", 0.0),
    ("large", "small", 0.5),
    ("large", "small", 0.7),
    ("large", "small", 0.75),
]


def classify_diameter(diameter_um):
    return CLASSES[np.digitize(diameter_um, THRESHOLDS.cut_offs_um[1:-1])]


def select_included(diameters_um):
    return np.sort(diameters_um[classification.classify_diameters(diameters_um, THRESHOLDS) != EXCLUDED])


def vote_by_area_median(diameters_um):
    included_um = select_included(diameters_um)
    return classify_diameter(np.quantile(included_um, 0.5, weights=included_um**2, method="inverted_cdf"))


def vote_by_two_populations(diameters_um):
    """Fit two log-normal populations, and classify the median of the one that covers more area."""
    from sklearn.mixture import GaussianMixture

    included_um = select_included(diameters_um)
    log_diameters = np.log(included_um)[:, None]
    mixture = GaussianMixture(2, random_state=0).fit(log_diameters)
    areas = included_um**2 @ mixture.predict_proba(log_diameters)
    return classify_diameter(np.exp(mixture.means_[areas.argmax(), 0]))


RULES = {
    "count": lambda diameters_um: (
        classification.compute_vote(diameters_um, THRESHOLDS, VoteRule.COUNT).verdict
    ),
    "area (default)": lambda diameters_um: (
        classification.compute_vote(diameters_um, THRESHOLDS, VoteRule.AREA).verdict
    ),
    "area median": vote_by_area_median,
    "two populations": vote_by_two_populations,
}


def simulate_section(main_class, other_class, other_fraction, rng, sphere_count=4000):
    """Return the projected diameters in a section of SECTION_UM through randomly placed spheres."""
    is_other = rng.random(sphere_count) < other_fraction
    radii_um = np.where(is_other, SPHERE_DIAMETERS_UM[other_class], SPHERE_DIAMETERS_UM[main_class]) / 2
    radii_um *= rng.lognormal(0, 0.1, sphere_count)
    distances_um = np.maximum(rng.uniform(0, 10, sphere_count) - SECTION_UM / 2, 0)  # center to section
    is_cut = distances_um < radii_um
    return 2 * np.sqrt(radii_um[is_cut] ** 2 - distances_um[is_cut] ** 2)


def list_cases():
    """Yield the group, pixels, mpp and crop size of each case. A case with many images is tiled."""
    for manifest in ("lymphoma/midog.csv", "lymphoma/human.csv", "labelled/lymph-node.csv"):
        rows_by_case = defaultdict(list)
        for row in read_manifest(require_test_data() / manifest, ["image", "label", "mpp", "case"]):
            if "midog" not in manifest or row["label"] == "canine lymphoma":
                rows_by_case[row.case].append(row)
        for rows in rows_by_case.values():
            pixels = tile_images([read_image(row.resolve_path("image")) for row in rows])
            yield rows[0]["label"], pixels, rows[0].mpp, CROP_PX if "midog" in manifest else None


def get_measurable_diameters(result, mpp, crop_px):
    table = result.object_table
    is_measurable = np.isin(table["exclusion"], ["", classification.TOO_SMALL, classification.TOO_LARGE])
    if crop_px:
        offsets_px = result.objects.centroid_um / mpp % crop_px
        is_measurable &= (abs(offsets_px - crop_px / 2) <= crop_px / 2 - CROP_MARGIN_PX).all(axis=1)
    return table["diameter_um"][is_measurable]


def format_counts(counts):
    return " / ".join(str(counts[verdict]) for verdict in VERDICTS)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def compare_on_spheres():
    print(
        f"Correct verdicts in 20 simulated sections of {SECTION_UM} µm; spheres of {SPHERE_DIAMETERS_UM} µm"
    )
    print_row("Cells", *RULES)
    rng = np.random.default_rng(0)
    for main_class, other_class, fraction in MIXTURES:
        sections = [simulate_section(main_class, other_class, fraction, rng) for _ in range(20)]
        correct_counts = [sum(rule(section) == main_class for section in sections) for rule in RULES.values()]
        print_row(f"{main_class}, {fraction:.0%} {other_class}", *correct_counts)


def compare_on_tissue(model):
    counts, hot_spot_counts = defaultdict(lambda: defaultdict(Counter)), Counter()
    for group, pixels, mpp, crop_px in list_cases():
        result = lymph_dicom.analyze(ImageReader(pixels, mpp), model=model)
        counts[group]["analyze"][result.verdict] += 1
        hot_spot_counts[group] += bool(result.hot_spots)
        diameters_um = get_measurable_diameters(result, mpp, crop_px)
        for name, rule in RULES.items():
            is_sufficient = len(select_included(diameters_um)) >= MIN_NUCLEUS_COUNT
            counts[group][name][rule(diameters_um) if is_sufficient else INDETERMINATE] += 1
    print(
        f"\nCases called {' / '.join(VERDICTS)}. `analyze` has every check, and includes cut nuclei of crops."
    )
    print_row("Tissue", "analyze", *RULES, "With a hot spot")
    for group, counts_by_rule in counts.items():
        print_row(group, *map(format_counts, counts_by_rule.values()), hot_spot_counts[group])


def compare_on_mosaics(model):
    """Report the hot spots in a mosaic of each label's patches, without and with an enlarged focus."""
    rows = read_manifest(require_test_data() / "labelled/lymph-node.csv", ["image", "label", "mpp"])
    print(f"\nMosaics of {MOSAIC_PATCH_COUNT} patches; a {FOCUS_UM} µm focus is enlarged {FOCUS_SCALE} times")
    for label in dict.fromkeys(row["label"] for row in rows):
        patches = [read_image(row.resolve_path("image")) for row in rows if row["label"] == label]
        pixels, mpp = tile_images(patches[:MOSAIC_PATCH_COUNT]), rows[0].mpp
        with_focus, side_px = pixels.copy(), round(FOCUS_UM / mpp)
        window = (slice(side_px // 2, side_px // 2 + side_px),) * 2
        with_focus[window] = cv2.resize(pixels[window], None, fx=FOCUS_SCALE, fy=FOCUS_SCALE)[
            :side_px, :side_px
        ]
        for name, mosaic in ((label, pixels), (f"{label} with a focus at {FOCUS_UM} µm", with_focus)):
            result = lymph_dicom.analyze(ImageReader(mosaic, mpp), model=model)
            print_row(
                name, result.finding.headline, [np.rint(spot.center_um).tolist() for spot in result.hot_spots]
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a segmenter; by default the bundled one")
    model = parser.parse_args().model
    compare_on_spheres()
    compare_on_tissue(model)
    compare_on_mosaics(model)


if __name__ == "__main__":
    main()
