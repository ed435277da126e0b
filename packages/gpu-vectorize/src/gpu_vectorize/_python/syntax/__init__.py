"""The visitors that translate Python's expressions, statements and calls."""

from gpu_vectorize._python.source import Syntax

__all__ = ["Syntax"]  # older pickles look for it here; see `_forwarding`
