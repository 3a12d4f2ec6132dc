"""Choose which units stay."""
