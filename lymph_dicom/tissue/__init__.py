"""Tissue detection and image quality checks."""
