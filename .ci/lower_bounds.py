"""Print a pin at the lower bound of each dependency, and of those of the extras that are named.

torch is left out, since the stage that installs these links in the one that is at hand.
"""

import re
import sys
import tomllib
from pathlib import Path

pins = set()
for file in Path(__file__).parents[1].glob("packages/*/pyproject.toml"):
    project = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
    extras = project.get("optional-dependencies", {})
    wanted = [entry for name in sys.argv[1:] for entry in extras.get(name, [])]
    for entry in project["dependencies"] + wanted:
        if not (bounded := re.match(r"([\w.-]+)>=([\d.]+)", entry)):
            sys.exit(f"{file} gives {entry} no lower bound.")
        if bounded[1] != "torch":
            pins.add(f"{bounded[1]}=={bounded[2]}")
print("\n".join(sorted(pins)))
