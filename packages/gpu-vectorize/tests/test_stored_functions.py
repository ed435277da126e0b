"""Functions that an earlier release pickled still open."""

import subprocess
import sys
from pathlib import Path

# The pickle holds three functions:
#   outer(x, scale=3) = (sqrt(x) + OFFSET) * scale + inner(x), with OFFSET = 2 and inner(x) = 2 x
#   total(row) = np.sum(row), with the signature (n)->()
#   from_source("lambda x: x + 1")
SCRIPT = """
import pickle, sys
outer, total, increment = pickle.load(sys.stdin.buffer)
print(outer([4.0, 9.0]), total([[1, 2], [3, 4]]), increment([5]))
"""


def test_format_1_opens_in_a_process_that_has_not_imported_the_package():
    stored = Path(__file__).with_name("functions_v1.pickle").read_bytes()
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], input=stored)
    assert output.decode().strip() == "[20. 33.] [3 7] [6]"
