import json
import re
import runpy
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def code_of(page):
    if page.suffix == ".md":
        return "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    cells = json.loads(page.read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES + NOTEBOOKS)), ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    if re.search(r"datasets\.(mc_maze|stevenson)", code_of(page)):
        monkeypatch.setenv("JAXNEURO_DATA", str(request.getfixturevalue("recordings").resolve()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXNEURO_SMALL", "1")
    pyplot.switch_backend("agg")
    with jax.numpy_rank_promotion("allow"):
        exec(compile(code_of(page), str(page), "exec"), {})
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/make_api.py"
