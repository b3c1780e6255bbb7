"""Installs Opwright into an empty environment, and uses it there with nothing on the PATH.

It passes no constraints, so it gets the newest release of each dependency, as a user does.

python tools/check_install.py          # a wheel built from this tree
python tools/check_install.py --git    # the last commit by its URL. It also generates from GPT-2
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PIP = [sys.executable, "-m", "pip", "--quiet"]
_BY_PRODUCTS = shutil.ignore_patterns("__pycache__", "*.egg-info")


def built_wheel(folder: Path) -> Path:
    """From a copy, so that nothing left by an earlier build gets in."""
    source = shutil.copytree(ROOT / "src", folder / "tree" / "src", ignore=_BY_PRODUCTS)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source.parent)
    files = {x.relative_to(source).as_posix() for x in source.rglob("*") if x.is_file()}
    subprocess.run([*_PIP, "wheel", "--no-deps", "-w", folder, source.parent], check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if missing := files - set(archive.namelist()):
            sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true")
    from_git = parser.parse_args().git
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "env", symlinks=os.name != "nt")
        programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        wanted = f"git+{ROOT.as_uri()}" if from_git else built_wheel(folder)
        clean = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        install = [*_PIP, "--python", programs / "python", "install", "--no-compile", wanted]
        subprocess.run(install, env=clean, check=True)
        clean |= {"PATH": "", "OPWRIGHT_CACHE_DIR": str(folder / "cache")}
        demo = [programs / "opwright", "demo", "--steps", "10"]
        uses = [programs / "python", ROOT / "tools/use_dependencies.py", *["--gpt2"] * from_git]
        for command in (demo, uses):
            subprocess.run(command, cwd=folder, env=clean, check=True)


if __name__ == "__main__":
    main()
