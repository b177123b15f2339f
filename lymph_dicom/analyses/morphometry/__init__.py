"""Lymphoma classified by 28 features of its nuclei, after a study of intestinal T-cell lymphomas."""
