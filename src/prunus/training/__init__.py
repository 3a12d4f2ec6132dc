"""Prune while a model trains, and win accuracy back by distillation."""
