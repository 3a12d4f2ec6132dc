"""Whether a model's own library can still build it after a cut, and what follows if it cannot."""
