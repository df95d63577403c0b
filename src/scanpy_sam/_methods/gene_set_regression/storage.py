"""Keys of ``pp.regress_gene_set``."""

REGRESSED = "regressed"


def get_scores_key(key: str) -> str:
    """The ``obsm`` array of the components that were regressed out."""
    return f"{key}_programme"
