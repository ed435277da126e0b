"""The arrays of other libraries. Each module has a `handle`, and is imported when one arrives."""
