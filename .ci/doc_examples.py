"""Run the Python blocks and the commands of the README, and then of each page, as a reader would.

Each page starts in a folder with the README's data and run, and with `latent_ssm` imported.
Training is cut to a few steps, so that a slow machine gets the same model.
Shell lines that install or launch (run.py, pip, torchrun) have checks of their own.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import latent_ssm
from latent_ssm.cli import main as latent_ssm_command
from latent_ssm.config import PRESETS

STEPS = {"README.md": 500, "commands.md": 30, "paper.md": 10, "training.md": 30}
USUAL_STEPS = 100
START_EMPTY = ("README.md", "commands.md", "paper.md")  # these make the default run themselves
BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_commands(block: str) -> None:
    for line in block.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "latent-ssm":
            print(f"$ {line}", flush=True)
            latent_ssm_command(arguments, standalone_mode=False)
        elif program in ("cc", "gcc") or program.startswith("./"):
            subprocess.run(line, shell=True, check=True)


def run_page(page: Path) -> int:
    text, steps = page.read_text(encoding="utf-8"), STEPS.get(page.name, USUAL_STEPS)
    for preset in PRESETS.values():
        preset |= {"minutes": None, "steps": steps}
    namespace, examples = {"__name__": "__main__", "latent_ssm": latent_ssm}, 0
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        code = re.sub(r"\bminutes(\s*=\s*|\s+)[\d.]+", rf"steps\g<1>{steps}", code)
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # tracebacks get the right line
            exec(compile(padding + code, page, "exec"), namespace)
        elif language == "console":
            run_commands("\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE)))
        elif language == "sh":
            run_commands(code)
        elif language == "c":  # its first line names its file
            Path(re.match(r"/\* (\S+\.c)\b", code)[1]).write_text(code, encoding="utf-8")
        elif language == "toml":
            Path("example.toml").write_text(code, encoding="utf-8")
            latent_ssm.Config.from_toml("example.toml")
        else:
            continue
        examples += 1
    return examples


def main(pages: list[Path]) -> None:
    for page in pages:
        began, folder = time.monotonic(), Path(page.stem)
        if page.name in START_EMPTY:
            folder.mkdir()
        else:
            shutil.copytree("README", folder)
        with contextlib.chdir(folder):
            examples = run_page(page)
        if page.name == "README.md" and not examples:
            sys.exit(f"{page} has no examples.")
        print(f"Ran {examples} examples of {page.name} in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]])
