"""What every package stands on: inputs, errors, ranks, and running a model without a mark."""
