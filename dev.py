"""Run Canter or its checks from a checkout, with nothing installed but Python 3.11 or newer.

    python dev.py canter ARGS...   the command line
    python dev.py test [ARGS...]   the tests; --quick leaves out the slow ones, and --all adds cases
    python dev.py lint             ruff, mypy and the layer check
    python dev.py peers            add SB3, for the tests that compare with it
    python dev.py speed [ARGS...]  a benchmark; or solving, scores, workers, scaling, soak, entropy

The first use makes a virtual environment in .venv, or in the folder that CANTER_VENV names.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = Path(os.environ.get("CANTER_VENV", ROOT / ".venv")).resolve()
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / "python"

PIP_ARGUMENTS = {
    "pip": ["pip>=25.1"],  # the first that reads dependency groups
    "canter": ["--editable", "."],
    "dev": ["--editable", ".[atari,minari,onnx,plot,ray,video,wandb]", "--group", "dev"],
    "torch": ["torch==2.13.0"],  # the version that the published comparisons used
    "sb3": ["--group", "sb3"],
    "benchmark": ["--editable", ".[atari,box2d,mujoco]", "--group", "sbx", "--group", "supersuit"],
}
WITH_PEERS = ("speed", "solving", "scores", "scaling")


def run(*command, cwd=ROOT):
    with subprocess.Popen([str(word) for word in command], cwd=cwd) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # the child got it too, and may be saving its work
    if process.returncode:
        sys.exit(process.returncode)


def install(*parts):
    """Install each part, unless that was done since pyproject.toml last changed."""
    if not (VENV / "installed").exists():
        venv.create(VENV, with_pip=True)
        (VENV / "installed").mkdir()
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    for part in ("pip", "canter", *parts):
        stamp = VENV / "installed" / part
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"Installing {part} into {VENV} ...", file=sys.stderr, flush=True)
            run(PYTHON, "-m", "pip", "install", "--quiet", *PIP_ARGUMENTS[part])
            stamp.write_text(digest)


def main(command=None, *arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Canter needs Python 3.11 or newer.")
    if command == "canter":
        install()
        run(PYTHON, "-m", "canter", *arguments, cwd=None)
    elif command == "test":
        install("dev")
        # Tests start many processes, and PYTHONDONTWRITEBYTECODE would have each compile anew.
        run(PYTHON, "-m", "compileall", "-q", "src", "benchmarks")
        quick = ["-m", "not slow"] if "--quick" in arguments else []
        rest = [word for word in arguments if word != "--quick"]
        run(PYTHON, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses=4", *quick, *rest)
    elif command == "lint":
        install("dev")
        run(BIN / "ruff", "check", ".")
        run(BIN / "ruff", "format", "--check", ".")
        run(BIN / "mypy")
        run(BIN / "lint-imports", "--no-cache")
    elif command == "peers":
        install("torch", "sb3")
    elif command in (*WITH_PEERS, "workers", "soak", "entropy"):
        install(*(("dev", "torch", "sb3", "benchmark") if command in WITH_PEERS else ()))
        run(PYTHON, "-m", f"benchmarks.{command}", *arguments)
    else:
        print(__doc__)
        sys.exit(0 if command in ("-h", "--help") else 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
