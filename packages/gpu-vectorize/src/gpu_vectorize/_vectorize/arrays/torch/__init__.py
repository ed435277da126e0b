"""Calls on torch tensors. This folder is imported only when a tensor arrives."""
