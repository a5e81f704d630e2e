"""Check that the wheels in a folder hold every tracked source file, templates included."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

PACKAGES_OF = {
    "latent_ssm": ["latent_ssm", "pendulum_env"],
    "latent_ssm_core": ["latent_ssm"],
    "pendulum_env": ["pendulum_env"],
}


def tracked_files(package: str) -> set[str]:
    source = Path(__file__).resolve().parents[1] / "packages" / package / "src"
    return set(subprocess.check_output(["git", "ls-files"], cwd=source, text=True).splitlines())


for distribution, packages in PACKAGES_OF.items():
    (wheel,) = Path(sys.argv[1]).glob(f"{distribution}-*.whl")
    with ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    missing = set().union(*map(tracked_files, packages)) - shipped
    foreign = {name for name in shipped if name.split("/")[0] not in packages}
    if missing or foreign:
        sys.exit(f"{wheel.name} lacks {sorted(missing)} and should not hold {sorted(foreign)}.")
    print(f"{wheel.name}: {len(shipped)} files")
