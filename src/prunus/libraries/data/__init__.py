"""From files, folders and data sets to a model's batches."""
