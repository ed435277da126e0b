"""Run another platform's real Python from Linux on x86-64.

    emulate.py wine|qemu FOLDER --install REQUIREMENT...    # sets it up in the folder
    emulate.py wine|qemu FOLDER -m pytest ...               # any other arguments go to that Python

Python comes from conda-forge, through micromamba. On Debian the other programs come from:

    apt-get install wine wine64
    apt-get install qemu-user libc6-arm64-cross libstdc++6-arm64-cross
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

VERSION = "3.11"
# The emulator, conda's name for the platform, and the tags of its wheels.
PLATFORMS = {
    "wine": ("wine", "win-64", ["win_amd64"]),
    "qemu": ("qemu-aarch64", "linux-aarch64", [f"manylinux_2_{n}_aarch64" for n in (28, 27, 17)]),
}
NEOVERSE_N1 = """\
Features : fp asimd atomics fphp asimdhp asimdrdm asimddp
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1
"""


def install(name: str, folder: Path, requirements: list[str]) -> None:
    _, platform, tags = PLATFORMS[name]
    if not (folder / "python").exists():
        create = "micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"
        options = "--prefix", folder / "python", "--platform", platform
        subprocess.run([*create, *options, f"python={VERSION}"], check=True)
    # pip judges a requirement's markers by this machine, and so misses one of pytest's on Windows.
    options = "--quiet", "--upgrade", "--no-warn-conflicts", "--only-binary=:all:", "colorama"
    target = "--python-version", VERSION, "--target", folder / "site"
    wheels = [f"--platform={tag}" for tag in tags]
    pip = sys.executable, "-m", "pip", "install"
    subprocess.run([*pip, *options, *target, *wheels, *requirements], check=True)


def run_wine(folder: Path, arguments: list[str]) -> int:
    environment = foreign_environment(folder, ";", drive="Z:") | {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n",  # Wine's C library lacks NumPy's needs
        "WINEPATH": f"Z:{folder}/python/Library/bin",
    }
    if not (folder / "wine").exists():
        own_libraries = environment | {"WINEDLLOVERRIDES": "mscoree,mshtml="}
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=own_libraries, check=True)
    # Wine hands Python only pipes as usable streams.
    command = ["wine", folder / "python/python.exe", *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, **streams) as python:
        while chunk := python.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return python.returncode


def run_qemu(folder: Path, arguments: list[str]) -> int:
    # Python takes this script for its own program, so its children go through QEMU too.
    script = folder / "python/bin/emulated-python"
    qemu = f"qemu-aarch64 -cpu neoverse-n1 -L {shlex.quote(str(arm_root(folder)))}"
    python = shlex.quote(str(script.with_name(f"python{VERSION}")))
    script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {python} "$@"\n')
    script.chmod(0o755)
    return subprocess.run([script, *arguments], env=foreign_environment(folder, ":")).returncode


def arm_root(folder: Path) -> Path:
    """QEMU looks for each file here first. ONNX Runtime crashes on an x86 `/proc/cpuinfo`."""
    root = folder / "root"
    if not root.exists():
        (root / "proc").mkdir(parents=True)
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    cores = (f"processor : {number}\n{NEOVERSE_N1}\n" for number in range(os.cpu_count() or 1))
    (root / "proc/cpuinfo").write_text("".join(cores))
    return root


def foreign_environment(folder: Path, separator: str, drive: str = "") -> dict[str, str]:
    """This one, less the settings that suit only this processor."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    paths = [folder / "site", *sorted(Path(__file__).resolve().parents[1].glob("packages/*/src"))]
    return kept | {"PYTHONPATH": separator.join(f"{drive}{path}" for path in paths)}


def main() -> int:
    if len(sys.argv) < 4 or sys.argv[1] not in PLATFORMS:
        sys.exit(__doc__)
    name, folder, arguments = sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3:]
    for program in (PLATFORMS[name][0], "micromamba"):
        if not shutil.which(program):
            sys.exit(f"{program} is not installed\n\n{__doc__}")
    if arguments[0] == "--install":
        install(name, folder, arguments[1:])
        return 0
    return (run_wine if name == "wine" else run_qemu)(folder, arguments)


if __name__ == "__main__":
    sys.exit(main())
