"""The kinds of RegionError."""

from lymph_dicom.errors import RegionError


class RoiFormatError(RegionError):
    """The file is unreadable, corrupt or in an unknown format."""


class RoiLimitError(RegionError):
    """The ROI exceeds a limit in `roi.limits`."""


class RoiMismatchError(RegionError):
    """The ROI belongs to another slide, or its coordinates cannot be mapped to this one."""


class NoRegionSelectedError(RegionError):
    """The ROI is valid, but leaves no region to analyze."""
