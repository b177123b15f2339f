"""The per-run parameters of nuclear-size."""

from pathlib import Path

from lymph_dicom.analyses.base import AnalysisParameters


class NuclearSizeParameters(AnalysisParameters):
    lymphoid: bool = False  # a pathologist states that the tissue is lymphoid, so it is not checked
    tissue_model: Path | None = None  # from `train tissue`; replaces the bundled model
    mitosis_model: Path | None = None  # from `train mitoses`; replaces the bundled model
