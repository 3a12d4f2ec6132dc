"""The command line. Each command is a function in a file of its own."""

from prunus.cli.commands import app, main

__all__ = ["app", "main"]
