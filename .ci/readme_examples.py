"""Run a README's Python blocks and `latent-ssm` commands, in order, in the current folder.

Training is cut to a few steps, so that a slow machine gets the same model.
Other shell lines (run.py, pip, git) have checks of their own.
"""

import re
import subprocess
import sys
from pathlib import Path

STEPS = 500
BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\.venv/bin/)?(latent-ssm\s.*)")


def shorten(code: str) -> str:
    return re.sub(r"\bminutes(\s*=\s*|\s+)[\d.]+", rf"steps\g<1>{STEPS}", code)


def run_commands(block: str) -> int:
    lines = block.replace("\\\n", " ").splitlines()
    commands = [match[1] for line in lines if (match := COMMAND.match(line.strip()))]
    for command in commands:
        # It trains for minutes when the README leaves the time to its default.
        bounded = re.search(r"--(minutes|steps)\b", command.split("#")[0])
        timed = re.sub(r"^latent-ssm\s+train\b", rf"\g<0> --steps {STEPS}", command)
        short = shorten(command) if bounded else timed
        print(f"$ {short}", flush=True)
        subprocess.run(["bash", "-eo", "pipefail", "-c", short], check=True)
    return len(commands)


def main(readme: Path) -> None:
    text = readme.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    examples = 0
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # tracebacks get the right line
            exec(compile(padding + shorten(code), readme, "exec"), namespace)
            examples += 1
        elif language in ("sh", "bash"):
            examples += run_commands(code)
    if not examples:
        sys.exit(f"{readme} has no Python block and no latent-ssm command.")
    print(f"Ran {examples} examples from {readme.name}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
