"""Numerical routines that several solvers share. Nothing here imports AnnData or Scanpy."""
