"""The parts of benchmarks/surface.py."""
