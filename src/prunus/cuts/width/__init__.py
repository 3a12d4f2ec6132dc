"""Which units stay: goals, rankings, and the counts that a budget allows."""
