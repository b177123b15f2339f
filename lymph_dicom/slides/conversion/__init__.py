"""Conversion of vendor slides and plain images to DICOM."""
