"""Gene set enrichment analysis."""
