"""DICOM objects that store a result in the study of its slide."""
