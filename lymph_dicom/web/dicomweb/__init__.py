"""Read-only DICOMweb over the stored slides, ROIs and results."""
