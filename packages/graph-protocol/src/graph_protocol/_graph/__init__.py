"""The graph protocol, and the algorithms over it."""
