"""The ways to run a layer, and the choice among them."""
