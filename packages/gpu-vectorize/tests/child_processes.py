"""Running a script in a new Python, for tests of what affects a whole process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import numpy as np
from gpu_vectorize import from_source, get_num_threads, set_num_threads
"""


def output_of(script, **environment):
    """The words that a script prints. It must succeed, with no warning."""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()
