"""The HTTP port: the review page, DICOMweb, health and metrics."""
