import re
from pathlib import Path

import nbformat
import pytest
from demo_cohort import copy_small_demo
from jupyter_client import KernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# The notebooks run unchanged, each in an empty namespace, but get the small cohort.
PRELUDE = """
import os, medtta.demo as demo
demo.FULL = demo.SMALL
os.chdir({folder!r})
%reset -f
"""


@pytest.fixture(scope="module")
def kernel():
    """Shared, since importing torch takes longer than most notebooks."""
    manager = KernelManager()
    manager.start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


@each_notebook
def test_a_notebook_is_stored_with_its_figures_and_one_cell_for_real_data(path):
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert_figures(code)
    assert not re.search(r"(?<![\w/+<])/(tmp|home|work|Users)/", path.read_text("utf-8"))
    marked = [cell for cell in cells if "your-data" in cell.metadata.get("tags", [])]
    assert len(marked) == 1
    assert marked == [cell for cell in cells if "prepare_demo(" in cell.source]


@each_notebook
def test_a_notebook_runs_and_shows_every_figure(path, kernel, tmp_path, tmp_path_factory):
    copy_small_demo(tmp_path_factory, tmp_path)
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(PRELUDE.format(folder=str(tmp_path))))
    client = NotebookClient(notebook, km=kernel)
    client.execute()
    client.kc.stop_channels()
    assert_figures(notebook.cells)


def assert_figures(cells):
    for cell in cells:
        last_line = cell.source.splitlines()[-1]
        if re.match(r"plot_|\w+\.figure\(", last_line) and "savefig" not in last_line:
            assert "image/png" in cell.outputs[-1].data
