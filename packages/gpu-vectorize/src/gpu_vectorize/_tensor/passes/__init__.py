"""Passes over tensor programs. Each returns a new graph."""
