"""The PDF report and the PNG picture."""
