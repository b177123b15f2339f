"""Writers that turn an AnalysisResult into DICOM objects, tables and reports."""
