"""The reader for DICOM whole-slide images."""
