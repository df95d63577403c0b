"""ZINB-WaVE factor analysis."""
