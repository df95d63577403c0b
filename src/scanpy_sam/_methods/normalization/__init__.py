"""Normalisation, covariate adjustment and RUV."""
