"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from numba import cuda
from scripts import start_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: A block that needs more than the CPU device says so in a comment on the line before it.
BLOCK = re.compile(r"(?:<!-- needs (.+?) -->\n)?```python\n(.*?)```", re.S)
#: The pages whose code needs the package of an extra.
EXTRAS = {"dask.md": "distributed", "mlir.md": "numba_cuda_mlir", "stores.md": "zarr"}


@pytest.mark.filterwarnings("ignore:there is no .* so numgraph runs on the CPU")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch, plain_numba):
    met = {"", "a GPU"} if cuda.is_available() else {""}
    if page.name in EXTRAS:
        pytest.importorskip(EXTRAS[page.name])
    blocks = BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page.name, "exec")
    script = tmp_path / "page.py"
    script.write_text("\n".join(code for need, code in blocks if need in met))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    assert "ng" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_batch_job_saves_on_sigterm_and_goes_on(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs" / "long-runs.md").read_text())
    (job,) = (code for need, code in blocks if need == "a process of its own")
    steps = []
    for _ in range(2):
        with start_script(f"import os\nos.chdir({str(tmp_path)!r})\n{blocks[0][1]}{job}") as process:
            try:
                steps.append(int(re.match(r"step (\d+)", process.stdout.readline())[1]))
                process.terminate()
                out, errors = process.communicate(timeout=60)
            finally:
                process.kill()
        assert (process.returncode, out.split()[-1:]) == (0, ["paused"]), errors
    assert 0 == steps[0] < steps[1]
