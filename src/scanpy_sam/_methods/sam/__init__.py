"""SAM: gene weights, weighted principal components and the neighbour graph."""
