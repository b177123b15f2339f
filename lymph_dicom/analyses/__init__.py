"""One package for each published method. Each analysis returns an AnalysisResult."""
