"""Take tokens out of a tokenizer, and their rows out of a model."""
