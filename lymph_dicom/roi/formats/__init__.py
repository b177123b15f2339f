"""One parser per ROI file format."""
