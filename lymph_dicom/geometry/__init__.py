"""Geometric types and polygon rasterization."""
