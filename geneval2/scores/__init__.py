"""Statistics for any benchmark: score lists, metrics with intervals, significance tests and sequential tests."""
