"""Metrics of graphs, clusterings and data sets."""
