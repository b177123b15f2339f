"""Regions of interest: reading, writing and automatic selection."""
