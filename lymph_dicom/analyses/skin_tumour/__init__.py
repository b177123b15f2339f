"""Skin tumours mapped and classified as in CATCH, after Fragoso-Garcia et al. 2023."""
