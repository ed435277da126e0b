"""The plumbing that every command shares."""

import io
import json
import os
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graph_protocol import Finding, InputError, _support
from graph_protocol._cli import (
    add_report_options,
    check_report_outputs,
    emit_findings,
    emit_report,
    progress,
    run_commands,
)
from graph_protocol._support import (
    atomic_path,
    check_outputs,
    format_bytes,
    format_count,
    format_table,
    printable,
)
from report_samples import flat, named, transformer

WARNING = Finding("warning", "dead-node", "nothing reads it", "main/a", "Remove it.")
ERROR = Finding("error", "cycle", "b needs b", "main/b")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_text("weights")
    return tmp_path / "model"


def analyze(work, *options):
    """Run a command whose analysis is the function `work`."""

    def run(arguments):
        check_report_outputs(arguments, ["model"])
        return emit_report(work(), arguments)

    def add_commands(commands):
        parser = commands.add_parser("analyze")
        add_report_options(parser)
        parser.set_defaults(run=run)

    return run_commands("tool", "", add_commands, ["analyze", *options])


@pytest.mark.parametrize(
    ("count", "as_bytes", "as_count"),
    [
        (None, "unknown", "unknown"),
        (0, "0 B", "0"),
        (1023, "1023 B", "1.02 k"),
        (1536, "1.50 KiB", "1.54 k"),
        (999_999, "976.56 KiB", "1.00 M"),
        (2**20 - 1, "1.00 MiB", "1.05 M"),
        (2**70, "1,048,576 PiB", "1,180,591 P"),
    ],
)
def test_sizes(count, as_bytes, as_count):
    assert (format_bytes(count), format_count(count)) == (as_bytes, as_count)


def test_table_aligns_by_terminal_columns():
    rows = [("层", 5), ("a\x1b", 1234), ("e\u0301", "")]
    assert format_table(rows, header=("name", "n"), align="<>").splitlines() == [
        "name      n",
        "-----  ----",
        "层        5",
        "a\\x1b  1234",
        "e\u0301",
    ]
    assert format_table([]) == ""


@given(st.text(st.characters(exclude_categories=())))
def test_printable_changes_only_what_is_not(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--html", "model", "--force"], "same file as the input model"),
        (["--dot", "folder/../model", "--force"], "same file as the input model"),
        (["--dot", "symlink", "--force"], "same file as the input model"),
        (["--dot", "hardlink", "--force"], "same file as the input model"),
        (["--dot", "new", "--html", "folder/../new"], "same file as the output new"),
        (["--html", "old"], "old: already exists; pass --force"),
        (["--html", "dangling"], "already exists"),
        (["--html", "folder", "--force"], "is a folder"),
        (["--html", "missing/page.html"], "there is no folder missing"),
    ],
)
def test_bad_outputs_are_refused_before_the_work(options, cause, tmp_path, model, capsys, request):
    if options[1] in ("symlink", "dangling"):
        request.getfixturevalue("symlinks")
        (tmp_path / "symlink").symlink_to(model)
        (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "folder").mkdir()
    (tmp_path / "old").write_text("old")
    (tmp_path / "hardlink").hardlink_to(model)
    assert analyze(lambda: pytest.fail("the work started"), *options) == 2
    assert cause in capsys.readouterr().err
    assert (model.read_text(), (tmp_path / "old").read_text()) == ("weights", "old")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_force_does_not_replace_a_special_file():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="not a regular file"):
        check_outputs(["pipe"], force=True)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    def work():
        (tmp_path / "page").write_text("mine")
        return transformer()

    assert analyze(work, "--html", "page") == 2
    assert (tmp_path / "page").read_text() == "mine"


def test_report_goes_to_files_and_stdout(tmp_path, capsys):
    report = flat(3, lambda index: [index - 1])
    (tmp_path / "page").write_text("old")
    assert analyze(lambda: report, "--json", "--dot", "graph", "--html", "page", "--force") == 0
    assert capsys.readouterr() == (report.to_json() + "\n", "")
    assert (tmp_path / "graph").read_text(encoding="utf-8") == report.to_dot()
    assert (tmp_path / "page").read_text(encoding="utf-8") == report.to_html()


def test_a_report_with_an_error_exits_with_1(capsys):
    assert analyze(transformer) == 1
    assert capsys.readouterr().out == f"{transformer()}\n"


def test_names_that_stdout_cannot_encode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert analyze(lambda: named("层")) == 1
    assert sys.stdout.buffer.getvalue().startswith(b"\\u5c42 (ONNX")


def test_error_messages_spell_out_escapes(capsys):
    def work():
        raise InputError("no node \x1b[2J\n  here")

    assert analyze(work) == 2
    assert capsys.readouterr().err == "tool: no node \\x1b[2J\n  here\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("say >&-", 1, ""),
        ("say >&- 2>&-", 1, ""),
        ("say >/dev/full", 2, "tool: [Errno 28] No space left on device\n"),
        ("say >/dev/full 2>/dev/full", 2, ""),
        ("say 1</dev/null", 2, "tool: [Errno 9] Bad file descriptor\n"),
    ],
)
def test_streams_that_cannot_be_written(arguments, status, complaint, tmp_path):
    (tmp_path / "tool.py").write_text("""
from graph_protocol._cli import progress, run_commands
def say(arguments):
    with progress("Saying"):
        print("hello")
    return 1
raise SystemExit(run_commands("tool", "", lambda c: c.add_parser("say").set_defaults(run=say)))
""")
    command = ["sh", "-c", f'"$0" tool.py {arguments}', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (status, complaint)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664, 0o755])
def test_a_replaced_file_keeps_its_mode(mode, model):
    model.chmod(mode)
    with atomic_path(model) as scratch:
        scratch.write_text("new")
        assert not scratch.stat().st_mode & 0o077
    assert (model.read_text(), model.stat().st_mode & 0o777) == ("new", mode)


def test_a_failed_write_leaves_the_old_file(model, tmp_path):
    with pytest.raises(RuntimeError), atomic_path(model) as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["weights"]


@pytest.mark.parametrize(
    ("findings", "status", "strict_status", "last_line"),
    [
        ([], 0, 0, "no findings"),
        ([WARNING], 0, 1, "1 warning"),
        ([WARNING, ERROR, WARNING], 1, 1, "1 error, 2 warnings"),
    ],
)
def test_findings(findings, status, strict_status, last_line, capsys):
    assert emit_findings(iter(findings)) == status
    assert capsys.readouterr().out == "\n".join([*map(str, findings), last_line, ""])
    assert emit_findings(findings, True, strict=True) == strict_status
    document = json.loads(capsys.readouterr().out)
    assert (document["schema"], document["schema_version"]) == ("irloom.findings", 1)
    assert [Finding(**row) for row in document["findings"]] == findings


class Stderr(io.StringIO):
    def __init__(self, terminal, awaited):
        super().__init__()
        self.terminal, self.awaited, self.seen = terminal, awaited, threading.Event()

    def isatty(self):
        return self.terminal

    def flush(self):
        if self.awaited in self.getvalue():
            self.seen.set()


def test_quick_work_is_silent(capsys):
    with progress("Working", delay=600):
        pass
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_line_that_is_erased_even_on_failure(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Stderr(terminal=True, awaited="\rWorking 1/3"))
    with pytest.raises(KeyError), progress("Working", 3, delay=0) as advance:
        advance()
        assert sys.stderr.seen.wait(60)
        raise KeyError
    assert sys.stderr.getvalue().endswith("\r\x1b[K")
    assert "\n" not in sys.stderr.getvalue()


def test_a_log_gets_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Stderr(terminal=False, awaited=" s)\n"))
    with progress("Reading \x1b[2J", delay=0):
        assert sys.stderr.seen.wait(60)
    assert sys.stderr.getvalue().startswith("Reading \\x1b[2J (")
    assert not {"\r", "\x1b"} & set(sys.stderr.getvalue())


@pytest.mark.parametrize("stream", [io.StringIO(), None, object()])
def test_a_library_prints_nothing_to_a_file_and_starts_no_thread(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    threads = threading.active_count()
    with _support.progress("Working", 2, delay=0) as advance:
        advance()
        assert threading.active_count() == threads


def test_a_notebook_gets_one_line_without_escape_codes(monkeypatch):
    kind = type("OutStream", (Stderr,), {"__module__": "ipykernel.iostream"})
    monkeypatch.setattr(sys, "stderr", kind(terminal=False, awaited="\rWorking ("))
    with _support.progress("Working", delay=0):
        assert sys.stderr.seen.wait(60)
    assert sys.stderr.getvalue().count("\n") == 1
    assert "\x1b" not in sys.stderr.getvalue()


def test_nested_work_does_not_fight_for_the_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Stderr(terminal=True, awaited="\rOuter"))
    with _support.progress("Outer", delay=0):
        assert sys.stderr.seen.wait(60)
        with _support.progress("Inner", delay=0):
            time.sleep(0.05)
    assert "Inner" not in sys.stderr.getvalue()
