"""ZINB-WaVE: a factor model of zero-inflated negative binomial counts."""
