"""What to remove: widths, blocks and the plan that holds them."""
