"""Plumbing that the irloom packages share. It is not public: siblings pin this exact version."""

from graph_protocol._support.collector import collector_paused
from graph_protocol._support.files import atomic_path, check_outputs, write_text
from graph_protocol._support.findings import did_you_mean
from graph_protocol._support.meter import progress
from graph_protocol._support.text import (
    format_bytes,
    format_count,
    format_table,
    plural,
    printable,
    shorten,
)

__all__ = [
    "atomic_path",
    "check_outputs",
    "collector_paused",
    "did_you_mean",
    "format_bytes",
    "format_count",
    "format_table",
    "plural",
    "printable",
    "progress",
    "shorten",
    "write_text",
]
