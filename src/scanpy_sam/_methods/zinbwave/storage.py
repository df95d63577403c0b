"""Keys of ``tl.zinbwave``."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ZinbKeys:
    """The keys of one fit."""

    #: ``obsm``: the factors.
    factors: str
    #: ``obsm`` and ``varm``: the other parameters of log(mu), and of logit(pi).
    mu: str
    pi: str
    #: ``var``
    theta: str
    fitted: str
    #: ``layers``
    weights: str
    residuals: str
    #: ``uns``
    record: str


def get_zinb_keys(key_added: str | None = None) -> ZinbKeys:
    """The keys for a ``key_added``. As with Scanpy's embeddings, the factors then go under that very name."""
    name = key_added or "zinbwave"
    suffixes = ("mu", "pi", "theta", "fitted", "weights", "residuals", "fit")
    return ZinbKeys(key_added or "X_zinbwave", *(f"{name}_{suffix}" for suffix in suffixes))
