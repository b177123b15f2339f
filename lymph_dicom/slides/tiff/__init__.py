"""The reader for TIFF files, which also gives access to their compressed tiles."""
