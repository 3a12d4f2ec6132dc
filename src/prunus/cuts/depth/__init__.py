"""Which blocks and layers go."""
