"""Synthetic cases for the trained analyses, and a mosaic of real patches. None represents a disease."""

import csv
import json
from functools import cache

import cv2
import numpy as np
from PIL import Image
from pydicom import Dataset

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.slides.image_reader import read_image

MPP = 0.5
DIAMETERS_UM = {"small cell": 4.5, "large cell": 8.0}
FOLLICLES = [((620, 640), 400), ((1560, 560), 380), ((1180, 1380), 390)]  # center and radius, in µm
NODE_UM = 2240, 2016
MOSAIC_MPP, TILE_PX = 0.46, 224
TILE_UM = MOSAIC_MPP * TILE_PX
TUMOUR_TILES = np.s_[2:6, 1:5]  # rows and columns


@cache
def make_cell_sheet(kind, seed=0, side_px=224):
    return draw_phantom(side_px, MPP, DIAMETERS_UM[kind], seed).pixels


def write_manifest(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_sheets_manifest(directory, first_seed=1, cases=4, images=2, **columns):
    """`columns` are functions of the label."""
    rows = []
    for label in DIAMETERS_UM:
        for seed in range(first_seed, first_seed + cases * images):
            Image.fromarray(make_cell_sheet(label, seed)).save(directory / (name := f"{label}-{seed}.png"))
            case = f"{label} {first_seed}.{(seed - first_seed) // images}"
            more = {column: value(label) for column, value in columns.items()}
            rows.append({"image": name, "label": label, "mpp": MPP, "case": case, **more})
    return write_manifest(directory / f"sheets-{first_seed}.csv", rows)


def make_centroblast_sheet(seed=0):
    """Paler and bluer than the small cells, so that a colour histogram tells them apart."""
    return (make_cell_sheet("large cell", seed) * (0.8, 0.8, 0.7) + (0, 30, 70)).astype(np.uint8)


def write_blocks_manifest(directory):
    rows = []
    for seed in range(1, 5):
        for label, pixels in (
            ("centroblast", make_centroblast_sheet(seed)),
            ("other", make_cell_sheet("small cell", seed)),
        ):
            for corner in range(0, 189, 7):
                name = f"{label}-{seed}-{corner}.png"
                Image.fromarray(pixels[corner : corner + 32, corner : corner + 32]).save(directory / name)
                rows.append({"image": name, "label": label, "mpp": MPP, "case": seed})
    return write_manifest(directory / "blocks.csv", rows)


def _draw_node_labels(mpp):
    """Return a label image: 0 is background, 1 interfollicular tissue, and 2 to 4 the follicles."""
    labels = np.zeros((round(NODE_UM[1] / mpp), round(NODE_UM[0] / mpp)), np.uint8)
    outline_um = [
        (150, 200),
        (1100, 60),
        (2100, 120),
        (2150, 1000),
        (1700, 1900),
        (700, 1950),
        (500, 1250),
        (90, 1000),
    ]
    cv2.fillPoly(labels, [(np.array(outline_um) / mpp).astype(np.int32)], 1)
    for number, (center_um, radius_um) in enumerate(FOLLICLES, start=2):
        cv2.circle(labels, [round(value / mpp) for value in center_um], round(radius_um / mpp), number, -1)
    return labels


def make_lymph_node(rich=(0, 1)):
    """An H&E section at MPP, whose follicles of these numbers are rich in the stand-in centroblasts."""
    labels = _draw_node_labels(MPP)
    repeats = len(labels) // 224, labels.shape[1] // 224, 1
    pixels = np.tile(make_cell_sheet("small cell"), repeats)
    cv2.copyTo(
        np.tile(make_centroblast_sheet(), repeats), np.isin(labels, np.add(rich, 2)).view(np.uint8), pixels
    )
    pixels[labels == 0] = 245
    return pixels


def make_cd20_section(mpp=4.0, turn_deg=70, follicle_color=(150, 105, 60)):
    """The next section: brown follicles in a pale blue counterstain, laid down at another angle."""
    colors = np.array([(245, 245, 245), (195, 200, 220), *[follicle_color] * 3], np.uint8)
    side_px = round(3200 / mpp)
    rotation = cv2.getRotationMatrix2D(np.divide(NODE_UM, 2 * mpp), turn_deg, 1)
    rotation[:, 2] += side_px / 2 - np.divide(NODE_UM, 2 * mpp)
    return cv2.warpAffine(
        colors[_draw_node_labels(mpp)], rotation, (side_px, side_px), borderValue=(245, 245, 245)
    )


def make_specimen_description(stain=None, block=None):
    """A SpecimenDescriptionSequence with a sampling step and a staining step, as in PS3.17 annex NN."""

    def build_step(code_value, scheme, meaning, text):
        name, item, holder = Dataset(), Dataset(), Dataset()
        name.CodeValue, name.CodingSchemeDesignator, name.CodeMeaning = code_value, scheme, meaning
        item.ValueType, item.ConceptNameCodeSequence, item.TextValue = "TEXT", [name], text
        holder.SpecimenPreparationStepContentItemSequence = [item]
        return [holder] if text else []

    description = Dataset()
    description.SpecimenIdentifier, description.SpecimenUID = "SECTION", "1.2.826.0.1.3680043.8.498.1"
    description.IssuerOfTheSpecimenIdentifierSequence = []
    description.SpecimenPreparationSequence = [
        *build_step("111705", "DCM", "Parent Specimen Identifier", block),
        *build_step("424361007", "SCT", "Using substance", stain),
    ]
    return [description]


def make_mosaic(data, label, number):
    """Seven by six tiles: real lymph node patches stand in for the tumour, and real skin lies around them."""
    first = 1 + 16 * number
    patches = [read_image(data / f"labelled/lymph-node/{label}-{n:03}.jpg") for n in range(first, first + 16)]
    tiles = np.full((7, 6, TILE_PX, TILE_PX, 3), 245, np.uint8)
    tiles[TUMOUR_TILES] = np.reshape(patches, (4, 4, TILE_PX, TILE_PX, 3))
    tiles[:2] = np.roll(_read_dermis_tiles(data), number, axis=1)
    return np.ascontiguousarray(tiles.swapaxes(1, 2).reshape(7 * TILE_PX, 6 * TILE_PX, 3))


@cache
def _read_dermis_tiles(data):
    import openslide

    with openslide.OpenSlide(data / "slides/vendor/cmu-1-small-region.svs") as slide:
        strip = np.asarray(slide.read_region((900, 1500), 0, (2 * TILE_PX, 6 * TILE_PX)).convert("RGB"))
    return strip.reshape(6, TILE_PX, 2, TILE_PX, 3).transpose(2, 0, 1, 3, 4)


def write_annotations(path, **boxes_px):
    """As QuPath saves rectangles, each with its class."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]],
            },
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, (x0, y0, x1, y1) in boxes_px.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_mosaics_manifest(directory, data):
    marks = write_annotations(
        directory / "marks.geojson",
        Tumor=[TILE_PX * tiles for tiles in (1, 2, 5, 6)],
        Dermis=[TILE_PX * tiles for tiles in (0, 0, 6, 2)],
    )
    rows = []
    for label in ("follicular-lymphoma", "reactive"):
        for number in range(4):
            Image.fromarray(make_mosaic(data, label, number)).save(
                directory / (name := f"{label}-{number}.jpg"), quality=92
            )
            rows.append(
                {"image": name, "annotations": marks.name, "label": label, "mpp": MOSAIC_MPP, "case": name}
            )
    return write_manifest(directory / "mosaics.csv", rows)
