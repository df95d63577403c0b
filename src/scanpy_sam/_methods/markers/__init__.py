"""Marker genes by moderated tests."""
