"""Residual branches: find them on the tape, rank them on data, and drop them."""
