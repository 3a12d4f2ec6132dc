"""Store weights in 8 or 4 bits, and choose how to round them and their activations."""
