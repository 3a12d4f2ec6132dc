"""Compiled inference whose weights and LoRAs can change between calls."""
