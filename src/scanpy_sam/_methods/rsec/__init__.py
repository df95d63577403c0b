"""RSEC consensus clustering."""
