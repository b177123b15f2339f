"""Names of the outputs. Importing this module loads no writer."""

from collections.abc import Iterable
from enum import StrEnum

from lymph_dicom.errors import SettingsError


class OutputType(StrEnum):
    """One output of a run. The values are public: options, settings and database rows hold them."""

    SEG = "seg"
    SR = "sr"
    ANN = "ann"
    PDF = "pdf"
    MAP = "map"
    JSON = "json"
    GEOJSON = "geojson"
    CSV = "csv"
    REGIONS = "regions"
    PICTURE = "picture"
    REPORT = "report"

    @property
    def is_dicom(self) -> bool:
        return self in DICOM_OUTPUTS


DICOM_OUTPUTS = (OutputType.SEG, OutputType.SR, OutputType.ANN, OutputType.PDF, OutputType.MAP)


def parse_output_types(names: Iterable[str] | None) -> list[OutputType]:
    """Return the output type of each of `names`, or all types if `names` is None."""
    names = list(OutputType if names is None else names)
    if unknown_names := [name for name in names if name not in list(OutputType)]:
        raise SettingsError(
            f"Unknown output {unknown_names[0]!r}. Choose from {', '.join(OutputType)}.", parameter="outputs"
        )
    return [OutputType(name) for name in names]
