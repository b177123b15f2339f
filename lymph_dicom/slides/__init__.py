"""Readers for DICOM slides, vendor files and plain images."""
