"""What users hold, and how each of their calls finds its program."""
