"""scone: ranking of normalisation procedures."""
