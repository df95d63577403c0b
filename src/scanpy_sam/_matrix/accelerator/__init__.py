"""The PyTorch implementation of the passes over a matrix. Importing it needs the ``gpu`` extra."""
