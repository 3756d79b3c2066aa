"""Runs the README's examples and the notebooks, and saves what they print in them."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]


def fill_readme(folder: Path) -> None:
    """A command gets its output if it has any lines after it."""

    def run(block: re.Match[str]) -> str:
        command = [sys.executable, "-m", *shlex.split(block[1])]
        printed = subprocess.check_output(command, cwd=folder, text=True)
        return f"$ {block[1]}\n{printed.strip()}\n"

    text = (ROOT / "README.md").read_text()
    (folder / "examples").symlink_to(ROOT / "examples")
    for file in re.finditer(r"^# (\w+\.toml)\n.*?(?=^```)", text, re.DOTALL | re.MULTILINE):
        (folder / file[1]).write_text(file[0])
    (ROOT / "README.md").write_text(re.sub(r"^\$ (.*)\n(?:(?!```).*\n)+", run, text, flags=re.MULTILINE))


def fill_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, resources={"metadata": {"path": path.parent}})
    client.execute()
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":  # remarks on compiling tell of this computer
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)
    with tempfile.TemporaryDirectory() as scratch:
        fill_readme(Path(scratch))
    for found in sorted((ROOT / "notebooks").glob("*.ipynb")):
        fill_notebook(found)
