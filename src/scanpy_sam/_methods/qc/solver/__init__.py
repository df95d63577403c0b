"""Quality control of cells and genes."""
