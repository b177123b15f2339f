"""The storage SOP classes and transfer syntaxes that the listener accepts."""

from pydicom import uid

SLIDE_SOP_CLASS = uid.VLWholeSlideMicroscopyImageStorage

# These are never analyzed. They are accepted because a PACS sends the service's own results back.
RESULT_ONLY_SOP_CLASSES = (uid.SegmentationStorage, uid.ParametricMapStorage, uid.EncapsulatedPDFStorage)

UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
COMPRESSED_SYNTAXES = (
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEGLSNearLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
    uid.RLELossless,
    # JPEG XL: lossless, JPEG recompression and lossy. pydicom 3.0 has no constants for them.
    *(uid.UID(f"1.2.840.10008.1.2.4.{suffix}") for suffix in (110, 111, 112)),
)

STORAGE_SYNTAXES: dict[str, tuple[str, ...]] = {
    SLIDE_SOP_CLASS: UNCOMPRESSED_SYNTAXES + COMPRESSED_SYNTAXES,
    uid.Comprehensive3DSRStorage: UNCOMPRESSED_SYNTAXES,
    uid.ComprehensiveSRStorage: UNCOMPRESSED_SYNTAXES,
    uid.EnhancedSRStorage: UNCOMPRESSED_SYNTAXES,
    uid.ExtensibleSRStorage: UNCOMPRESSED_SYNTAXES,
    uid.BasicTextSRStorage: UNCOMPRESSED_SYNTAXES,
    uid.MicroscopyBulkSimpleAnnotationsStorage: UNCOMPRESSED_SYNTAXES,
    uid.SegmentationStorage: UNCOMPRESSED_SYNTAXES + COMPRESSED_SYNTAXES,
    uid.ParametricMapStorage: UNCOMPRESSED_SYNTAXES,
    uid.EncapsulatedPDFStorage: UNCOMPRESSED_SYNTAXES,
}
# Slides, and the objects that can hold ROIs.
SOURCE_SOP_CLASSES = tuple(
    sop_class for sop_class in STORAGE_SYNTAXES if sop_class not in RESULT_ONLY_SOP_CLASSES
)
