"""One file for each verb: its signature, its docstring and the order of its steps."""
