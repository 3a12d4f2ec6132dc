"""Masks: make them (``sparsify``), and turn anyone's masks into a smaller model (``shrink``)."""
