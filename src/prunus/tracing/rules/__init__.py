"""One small rule for each operator."""
