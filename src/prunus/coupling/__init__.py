"""Queries on the tape that find a model's groups, and what keeps the other widths fixed."""
