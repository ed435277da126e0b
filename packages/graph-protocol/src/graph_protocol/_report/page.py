"""A report as one web page. The scripts in `assets/` draw it from the report's own JSON."""

from __future__ import annotations

import base64
import hashlib
import html
from importlib import resources
from string import Template
from typing import TYPE_CHECKING

from graph_protocol._support.text import printable

if TYPE_CHECKING:
    from graph_protocol._report.rows import Report

# In the order in which they build on each other. They share one scope.
_SCRIPTS = (
    "common", "names", "outline", "groups", "findings", "operators", "kernels", "layered",
    "layout", "viewport", "graph", "navigation", "search", "details", "timeline", "main",
)  # fmt: skip


def render_page(report: Report) -> str:
    script = "\n".join(_read(f"assets/{name}.js") for name in _SCRIPTS)
    return Template(_read("assets/page.html")).substitute(
        title=html.escape(printable(report.title)),
        # Without a `<`, no name can close the script element or open a comment in it.
        report=report.to_json(indent=None).replace("<", "\\u003c"),
        style=_read("assets/page.css") + _read("assets/graph.css"),
        script=script,
        script_hash=_hash(script),
    )


def render_frame(report: Report) -> str:
    """The page in a frame, which keeps its styles and scripts apart from a notebook's."""
    return (
        '<iframe title="irloom report" sandbox="allow-scripts" '
        'style="width: 100%; height: 860px; border: 0" '
        f'srcdoc="{html.escape(render_page(report))}"></iframe>'
    )


def _read(path: str) -> str:
    return resources.files("graph_protocol._report").joinpath(path).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """The token by which the page's content security policy admits this script and no other."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
