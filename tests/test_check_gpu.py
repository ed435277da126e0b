"""The command that checks a GPU, as far as it goes without one."""

import runpy
import sys

import pytest


@pytest.fixture
def main(repository):
    return runpy.run_path(str(repository / "tools/check_gpu.py"))["main"]


def test_without_a_gpu_it_says_so(main, capsys):
    main.__globals__["FIND_GPU"] = "raise RuntimeError('no driver')"
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "must both find a GPU, or use --rehearse: RuntimeError: no" in capsys.readouterr().err


def test_a_step_that_fails_or_overruns_does_not_stop_the_others(main, capfd):
    programs = {
        "doctor": "import graph_protocol; print('found')",
        "kernels": "exit(1)",
        "race": "import time; time.sleep(600)",
    }
    main.__globals__["command"] = lambda step, **_: [sys.executable, "-c", programs[step]]
    assert main(["--rehearse", "kernels", "doctor"]) == 1
    main.__globals__["MOST_SECONDS"] = 0
    assert main(["--rehearse", "race"]) == 1
    text = capfd.readouterr().out
    for line in ("kernels | failed", "doctor\nfound", "doctor | passed", "it ran out of time"):
        assert line in text


def test_a_step_is_skipped_without_a_module_that_it_needs(repository, capsys):
    script = runpy.run_path(str(repository / "tools/check_gpu.py"))
    script["NEEDS"]["doctor"] = ["a_module_that_is_not_there"]
    assert script["main"](["--rehearse", "doctor"]) == 0
    assert "doctor | skipped: it needs a_module_that_is_not_there" in capsys.readouterr().out
