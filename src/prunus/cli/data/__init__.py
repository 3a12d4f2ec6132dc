"""From --data to batches."""
