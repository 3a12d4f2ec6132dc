"""Everything that knows a model library. Each library is imported only when it is needed."""
