"""Partitions, their stability under resampling, and trees over clusters."""
