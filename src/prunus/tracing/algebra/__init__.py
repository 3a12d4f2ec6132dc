"""The mathematics of widths: axes, their layouts in memory, and equations between counts."""
