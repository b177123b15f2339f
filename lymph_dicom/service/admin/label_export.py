"""Exports verified verdicts as a `calibrate` manifest, with the levels and regions that were reviewed."""

import csv
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import shapely
from sqlalchemy.orm import Session

from db.database import Database
from db.models import Run, Slide
from db.queries import indexing, records
from db.queries.runs import find_verified_run
from db.queries.search import SlideFilter
from lymph_dicom.analyses.base import AnalysisConfig, ProgressCallback
from lymph_dicom.errors import LymphDicomError
from lymph_dicom.outputs.records import format_csv_cell
from lymph_dicom.service.admin.result_export import validate_empty_directory
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.utils.files import CSV_ENCODING

MANIFEST_NAME = "labels.csv"
MANIFEST_COLUMNS = ("image", "label", "case", "roi", "mpp", "species", "slide", "run", "verified_by")


@dataclass
class LabelExport:
    """The outcome of `export_labels`."""

    manifest_path: Path
    label_count: int = 0
    skip_reasons: dict[int, str] = field(default_factory=dict)  # by slide ID


def export_labels(
    database: Database,
    slide_filter: SlideFilter,
    output_directory: Path,
    copy_images: bool,
    progress: ProgressCallback,
) -> LabelExport:
    """Write a manifest to `output_directory`. Images are symbolic links unless `copy_images` is set."""
    validate_empty_directory(output_directory)
    export, rows = LabelExport(output_directory / MANIFEST_NAME), []
    case_ids: dict[object, int] = {}
    with database.open_read_session() as session:
        slide_ids = records.list_verified_slide_ids(session, slide_filter)
        for completed_count, slide_id in enumerate(slide_ids, start=1):
            slide = session.get_one(Slide, slide_id)
            try:
                run = _require_labeled_run(slide)
                row = _export_run(session, database.data_directory.root, run, output_directory, copy_images)
            except LymphDicomError as error:
                export.skip_reasons[slide_id] = str(error)
                continue
            # All studies of a patient form one case; otherwise cross-validation would test on training data.
            case_id = case_ids.setdefault(slide.case.patient_id or slide.case_id, slide.case_id)
            rows.append(row | {"case": f"case-{case_id}"})
            progress(completed_count, len(slide_ids))
    if not rows:
        reasons = [f" Slide {slide_id}: {reason}" for slide_id, reason in export.skip_reasons.items()]
        raise LymphDicomError(
            f"No slide has a usable label. Verify verdicts on the review page first.{''.join(reasons[:3])}"
        )
    with export.manifest_path.open("w", encoding=CSV_ENCODING, newline="") as file:
        writer = csv.DictWriter(file, MANIFEST_COLUMNS)
        writer.writeheader()
        writer.writerows(rows)
    export.label_count = len(rows)
    return export


def _require_labeled_run(slide: Slide) -> Run:
    if not (run := find_verified_run(slide)):
        raise LymphDicomError("A later run superseded the verified verdict.")
    if not run.result:
        raise LymphDicomError("The verification run is still queued.")
    if run.analysis != AnalysisConfig.analysis:
        raise LymphDicomError(
            f"The analysis is {run.analysis}, but `calibrate` fits {AnalysisConfig.analysis}."
        )
    if run.result.verdict not in run.result.classes:
        raise LymphDicomError(f"The verified verdict is '{run.result.verdict}', which is not a class.")
    return run


def _export_run(
    session: Session, root: Path, run: Run, output_directory: Path, copy_images: bool
) -> dict[str, object]:
    """Write the images and regions of `run` to `output_directory`, and return its manifest row."""
    assert run.result
    images = indexing.list_instances_by_id(session, run.image_ids)
    if any(image.purged_at for image in images):
        raise LymphDicomError("The pixel data was purged. Send the slide again.")
    image_paths, mpp = [root / image.path for image in images], run.options.get("mpp")
    with open_slide(image_paths, mpp=mpp, include_sibling_files=False) as slide:
        pixel_size_um = slide.levels[0].mpp_x, slide.levels[0].mpp_y
    # The regions as analyzed: clipped, with their holes, whether drawn or selected automatically.
    shapes_um = [shapely.from_wkt(region.outline_um) for region in run.regions]
    shapes_px = [shapely.transform(shape, lambda points_um: points_um / pixel_size_um) for shape in shapes_um]
    features = [{"type": "Feature", "geometry": shapely.geometry.mapping(shape)} for shape in shapes_px]

    image_directory = output_directory / f"slide-{run.slide_id}"
    image_directory.mkdir(parents=True)
    for path in image_paths:
        if copy_images:
            shutil.copyfile(path, image_directory / path.name)
        else:
            (image_directory / path.name).symlink_to(path)
    roi_path = image_directory.with_suffix(".geojson")
    roi_path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    species = run.result.summary["parameters"]["species"]
    return {
        "image": image_directory.name,
        "label": run.result.verdict,
        "roi": roi_path.name,
        "mpp": mpp,
        "species": format_csv_cell(species),
        "slide": run.slide_id,
        "run": run.number,
        "verified_by": format_csv_cell(run.verified_by or ""),
    }
