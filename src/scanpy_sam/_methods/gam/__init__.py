"""Gene trends along lineages, and their tests."""
