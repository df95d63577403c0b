"""Slingshot (Street et al. 2018): a tree over clusters, and simultaneous principal curves along it."""
