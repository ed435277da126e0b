"""The `vectorize` decorator, and its calls on the arrays of each library."""
