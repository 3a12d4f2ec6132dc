"""Work on a model that is larger than memory: its tensors lie in files, and steps are recorded."""
