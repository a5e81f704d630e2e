"""Set up .venv if it needs it, then run the demo or the tests.

python3 run.py demo [options of `latent-ssm demo`]
python3 run.py test [options of pytest]
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / "python"
TESTED_TORCH = "torch==2.13.0"


def fingerprint() -> str:
    """Change whenever the install would: another folder, Python, torch or project file."""
    files = [ROOT / "pyproject.toml", ROOT / "hatch_build.py"]
    files += sorted(ROOT.glob("packages/*/pyproject.toml"))
    parts = [ROOT, sys.version_info[:2], TESTED_TORCH, *(file.read_bytes() for file in files)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def set_up(target: str) -> None:
    """Install `target`, "." or ".[dev]", unless the stamp of a finished install covers it."""
    stamp = VENV / "installed.txt"
    current = fingerprint()
    if stamp.exists() and stamp.read_text() in (f"{current} {target}", f"{current} .[dev]"):
        return
    stamp.unlink(missing_ok=True)
    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    install = [PYTHON, "-m", "pip", "install", TESTED_TORCH]
    commands = [install, [*install, "--editable", target]]
    if Path(sys.prefix).resolve() != VENV.resolve():  # a running Python cannot replace itself
        commands.insert(0, [sys.executable, "-m", "venv", VENV])
    for command in commands:
        if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
            sys.exit("Set-up failed, for the reason above. The same command will try it again.")
    stamp.write_text(f"{current} {target}")


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This is Python {sys.version.split()[0]}; latent-ssm needs 3.11 or later.")
    job, *arguments = sys.argv[1:] or [""]
    environment = {**os.environ, "PATH": os.pathsep.join([str(SCRIPTS), *os.get_exec_path()])}
    if job == "demo":
        set_up(".")
        return subprocess.call([SCRIPTS / "latent-ssm", "demo", *arguments], env=environment)
    if job == "test":
        set_up(".[dev]")
        return subprocess.call([PYTHON, "-m", "pytest", *arguments], cwd=ROOT, env=environment)
    if job in ("-h", "--help"):
        print(__doc__)
        return 0
    sys.exit(f"Expected demo or test, but found {job!r}.\n\n{__doc__}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
