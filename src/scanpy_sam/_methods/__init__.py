"""One package for each method: its public functions, stored keys, tables, plots and solver."""
