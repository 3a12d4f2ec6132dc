"""Run a model and record its operators, with the axes that they couple."""
