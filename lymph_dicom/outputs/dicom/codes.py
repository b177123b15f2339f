"""Coded concepts: standard codes where they exist, and private codes otherwise."""

from zlib import crc32

import highdicom as hd
from pydicom.sr.coding import Code

from lymph_dicom import PRODUCT_NAME
from lymph_dicom.outputs.text import truncate_dicom_text
from lymph_dicom.result import AnalysisMetadata, Quantity
from lymph_dicom.utils.text import escape_control_characters

SCHEME = "99LYMPHDICOM"
MAX_CODE_VALUE_LENGTH = 16  # OHIF and Slim do not read Long Code Value

ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
TISSUE = Code("85756007", "SCT", "Tissue")
NUCLEUS = Code("84640000", "SCT", "Nucleus")
INDETERMINATE = Code("280416009", "SCT", "Indeterminate result")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
PROCEDURE = Code("363679005", "SCT", "Imaging procedure")  # CID 100 has no code for microscopy
SEGMENTATION = Code("113076", "DCM", "Segmentation")
IMAGE_PROCESSING = Code("110001", "DCM", "Image Processing")
MITOTIC_FIGURE = Code("mitotic_figure", SCHEME, "Mitotic figure")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")

# (property category, property type), by kind of object.
PROPERTIES = {"nucleus": (ANATOMICAL_STRUCTURE, NUCLEUS), "tissue": (TISSUE, TISSUE)}
UNITS = {
    "um": Code("um", "UCUM", "micrometer"),
    "um2": Code("um2", "UCUM", "square micrometer"),
    "mm2": Code("mm2", "UCUM", "square millimeter"),
    "%": Code("%", "UCUM", "percent"),
    "count": Code("{count}", "UCUM", "count"),
    "ratio": Code("{ratio}", "UCUM", "ratio"),
    "deg": Code("deg", "UCUM", "degree"),
    "deg2": Code("deg2", "UCUM", "square degree"),
    "um4": Code("um4", "UCUM", "micrometer to the fourth power"),
    "bit": Code("bit", "UCUM", "bit"),
    "bit2": Code("bit2", "UCUM", "square bit"),
}
# Statistics get private codes, because Slim hides the modifier that distinguishes a mean from a median.
STANDARD_QUANTITIES = {
    "diameter_um": Code("81827009", "SCT", "Diameter"),
    "area_um2": Code("42798000", "SCT", "Area"),
}


def build_private_code(value: str, meaning: str) -> Code:
    """Return a code in the private scheme. A truncated `value` ends in a checksum, to stay unique."""
    if truncate_dicom_text(value, MAX_CODE_VALUE_LENGTH) != value:
        checksum = crc32(ascii(value).encode()) & 0xFFFF
        value = f"{truncate_dicom_text(value, MAX_CODE_VALUE_LENGTH - 4)}{checksum:04x}"
    return Code(value, SCHEME, truncate_dicom_text(meaning))


def get_quantity_code(quantity: Quantity) -> Code:
    return STANDARD_QUANTITIES.get(quantity.key) or build_private_code(quantity.key, quantity.label)


def format_algorithm_name(method: AnalysisMetadata) -> str:
    return truncate_dicom_text(f"{PRODUCT_NAME} {method.analysis}")


def list_algorithm_parameters(method: AnalysisMetadata) -> dict[str, str]:
    """Return the model, the profile and the parameters of `method` that have a value."""
    identity = {"model": method.model_name, "model_sha256": method.model_sha256, "profile": method.profile}
    return {
        escape_control_characters(name): escape_control_characters(value)
        for name, value in {**identity, **method.parameters}.items()
        if value
    }


def build_algorithm_identification(method: AnalysisMetadata) -> hd.AlgorithmIdentificationSequence:
    return hd.AlgorithmIdentificationSequence(
        format_algorithm_name(method),
        ARTIFICIAL_INTELLIGENCE,
        method.software_version,
        parameters=list_algorithm_parameters(method),
    )
