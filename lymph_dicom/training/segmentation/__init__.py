"""Training and evaluation of nucleus segmenters."""
