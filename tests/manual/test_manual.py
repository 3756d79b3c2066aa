"""The docs and the notebooks do what they say."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def lay_out(folder, page):
    """Make a folder look like a clone to a page."""
    if "examples/triton" in page.read_text():
        pytest.importorskip("triton")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "notebooks").mkdir()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_every_command_and_program_runs(page, cli, tmp_path):
    """A block whose first line names a file is saved as that. The `sh` blocks are the Makefile's, which CI runs."""
    lay_out(tmp_path, page)
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "console":
            for line in re.findall(r"^\$ (.*)", text, re.MULTILINE):
                assert line.startswith("perfsim ")
                cli(line.removeprefix("perfsim "))
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tutorials_kernel_is_short_and_public():
    text = blocks(ROOT / "docs/tutorial.md")[0][1]
    assert len(text.splitlines()) < 60 and not re.search(r"\._|import _", text)


@pytest.mark.parametrize("name", ["perfsim", "kernels_ref", "kernels_ref.moa", "hwspecs"])
def test_the_api_page_lists_just_the_public_names(name):
    section = (ROOT / "docs/api.md").read_text().split(f"## `{name}`\n")[1].split("\n## ")[0]
    listed = {word for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for word in re.findall(r"\w+", cell)}
    module = importlib.import_module(name)
    assert listed == set(module.__all__) and all(getattr(module, word) for word in listed)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_can_be_read_without_running_it(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert all(cell["execution_count"] for cell in cells) and any("image/png" in o.get("data", ()) for o in outputs)
    assert not any(output["output_type"] == "error" for output in outputs) and str(ROOT) not in path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.delenv("MPLBACKEND")
    lay_out(tmp_path, path)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()
    kinds = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"image/png", "text/html"} <= kinds
