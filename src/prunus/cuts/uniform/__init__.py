"""``uniform=True``: only widths that the model's own config can state."""
