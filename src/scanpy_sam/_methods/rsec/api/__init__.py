"""Public functions: read, validate, call the solver, write."""
