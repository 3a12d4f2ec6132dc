"""Learn from data which units matter, and refit the layers that lose inputs."""
