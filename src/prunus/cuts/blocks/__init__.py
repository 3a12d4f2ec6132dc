"""Residual branches: find them on the tape, and the edits that remove them."""
