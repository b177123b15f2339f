"""Lymphoma classified by nuclear size, after Haghofer et al. 2023."""
