"""Run the Python examples of a Markdown page, in order and in one namespace.

    python tools/run_examples.py docs/vectorize.md

A `python` block runs, and a `py` block is only shown. A block with `title="name"` is saved under
that name first. All of it happens in a temporary folder.
"""

import contextlib
import re
import runpy
import sys
import tempfile
from pathlib import Path

FENCE = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def run(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    script = ""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in FENCE.finditer(text):
            language, title, code = block.groups()
            if title:
                Path(title).parent.mkdir(parents=True, exist_ok=True)
                Path(title).write_text(code, encoding="utf-8")
            elif language == "python":
                # Blank lines make a traceback's line numbers those of the page.
                script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + code
        path = Path(folder, f"{page.stem}_examples.py")
        path.write_text(script, encoding="utf-8")
        runpy.run_path(str(path), run_name="__main__")


if __name__ == "__main__":
    run(Path(sys.argv[1]))
