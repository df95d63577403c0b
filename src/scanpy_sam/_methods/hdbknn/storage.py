"""Keys of ``tl.hdbknn``."""

HDBKNN = "hdbknn"


def get_outlier_key(key: str) -> str:
    """The ``obs`` column of the cells that HDBSCAN left to their neighbours."""
    return f"{key}_outlier"
