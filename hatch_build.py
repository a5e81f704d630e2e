"""Give the root distribution its members' dependencies, extras, commands and entry points.

The root bundles the members' source instead of depending on them by name, which a registry
would resolve to a stranger's package.
"""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class MergeMembers(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        dependencies: set[str] = set()
        extras: dict[str, set[str]] = {}
        scripts: dict[str, str] = {}
        entry_points: dict[str, dict[str, str]] = {}
        for member in self.config["members"]:
            text = Path(self.root, member, "pyproject.toml").read_text(encoding="utf-8")
            project = tomllib.loads(text)["project"]
            dependencies.update(project["dependencies"])
            scripts.update(project.get("scripts", {}))
            for name, requirements in project.get("optional-dependencies", {}).items():
                extras.setdefault(name, set()).update(requirements)
            for group, entries in project.get("entry-points", {}).items():
                entry_points.setdefault(group, {}).update(entries)
        extras["dev"] = set(self.config["dev"]).union(*extras.values())

        metadata["dependencies"] = sorted(dependencies)
        metadata["optional-dependencies"] = {name: sorted(extras[name]) for name in extras}
        metadata["scripts"] = scripts
        metadata["entry-points"] = entry_points
