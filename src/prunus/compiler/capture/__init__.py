"""From a model and a call to a graph, and noticing when the model has changed."""
