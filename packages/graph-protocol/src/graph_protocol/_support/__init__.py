"""Plumbing that the irloom packages share. It is not public: siblings pin this exact version."""

from graph_protocol._findings import did_you_mean
from graph_protocol._support.commands import Commands, run_commands
from graph_protocol._support.files import atomic_path, write_text

__all__ = ["Commands", "atomic_path", "did_you_mean", "run_commands", "write_text"]
