"""A sequence of cuts to look at, edit, store and apply, and the report of applying it."""
