"""A model as a session holds it: the records of its file, checked, with the weights mapped.

A session starts without importing `onnx`. So a binary file is read here, for the reasons in `wire`,
and what only `onnx` can tell is cached on disk.
"""
