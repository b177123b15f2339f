"""Limits on the size of an ROI. Each is well above what a pathologist draws."""

from lymph_dicom.roi.errors import RoiLimitError

MAX_FILE_MB = 100
MAX_DICOM_MB = 25  # fits MAX_VERTICES in their largest encoding
MAX_REGIONS = 1_000
MAX_SHAPES = 10_000  # regions and exclusions
MAX_FILE_SHAPES = 100_000  # in one GeoJSON file, except cell detections
MAX_VERTICES = 1_000_000  # in one file, and in all shapes that a run uses
MAX_OUTLINE_VERTICES = 200_000
MAX_SELF_INTERSECTIONS = 5_000  # in one outline; the cost of its repair grows with them
MAX_AREA_MM2 = 400
MAX_COORDINATE = 1e9  # one meter in nanometers, the smallest unit of any format


def validate_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_MB * 1_000_000:
        raise RoiLimitError(
            f"The file exceeds the limit of {MAX_FILE_MB} MB. Save only the regions, without cell detections."
        )


def validate_count(count: int, limit: int, item_name: str) -> None:
    """Raise RoiLimitError if `count` exceeds `limit`. `item_name` is a plural, such as "regions"."""
    if count > limit:
        raise RoiLimitError(
            f"The ROI has {count:,} {item_name}, and the limit is {limit:,}. "
            "Keep only the regions to be analyzed, and simplify their outlines."
        )
