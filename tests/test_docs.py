"""Every Python block of the README and the docs runs. A page's blocks share one namespace."""

import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import pytest

from tests.processes import CHECKOUT, output_of

PYTHON_BLOCK = re.compile(r"^( *)```python\n(?P<code>.*?)^\1```$", re.MULTILINE | re.DOTALL)


def python_blocks(text):
    """Return each block, padded with blank lines so that a traceback gives the page's own line."""
    return [
        "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        for match in PYTHON_BLOCK.finditer(text)
    ]


BLOCKS = {
    page: blocks
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
    if (blocks := python_blocks(page.read_text(encoding="utf-8")))
}
# The CuPy suite runs this one.
GPU_PAGE = CHECKOUT / "docs/gpu.md"
# And real ranks this one.
MPI_PAGE = CHECKOUT / "docs/distributed.md"
# This one starts joblib's workers, which need a real script and must not outlive the test.
SCRIPT_PAGE = CHECKOUT / "docs/fine-tuning.md"
# This one has a test of its own, for its pictures.
TUTORIAL = CHECKOUT / "docs/tutorial.md"


def test_blocks_are_found_at_their_lines():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  b = 2\n  ```\n"
    assert python_blocks(page) == ["\n" * 2 + "a = 1\n", "\n" * 9 + "b = 2\n"]


def test_the_readme_shows_code():
    assert CHECKOUT / "README.md" in BLOCKS


@pytest.mark.parametrize(
    "page",
    [page for page in BLOCKS if page not in (GPU_PAGE, MPI_PAGE, SCRIPT_PAGE, TUTORIAL)],
    ids=lambda page: page.relative_to(CHECKOUT).as_posix(),
)
def test_blocks_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


def test_blocks_run_as_a_script(tmp_path):
    (tmp_path / "page.py").write_text("".join(BLOCKS[SCRIPT_PAGE]), encoding="utf-8")
    output_of(sys.executable, "-W", "error::UserWarning", "page.py", cwd=tmp_path)


def run_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, because dataclasses and pickle look a class's module up by its name.
    module = types.ModuleType("documentation_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCKS[page]:
        exec(compile(block, str(page), "exec"), vars(module))
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def test_the_tutorial_makes_the_pictures_that_it_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    run_page(TUTORIAL, tmp_path, monkeypatch)
    shown = set(re.findall(r"!\[.*\]\((.*)\)", TUTORIAL.read_text(encoding="utf-8")))
    assert shown == {path.name for path in tmp_path.iterdir()}
    assert all((TUTORIAL.parent / name).exists() for name in shown)


if __name__ == "__main__":  # Remake a page's pictures, with a palette that keeps them small.
    from PIL import Image

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        run_page(CHECKOUT / f"docs/{sys.argv[1]}.md", folder, patch)
        for made in Path(folder).glob("*.png"):
            Image.open(made).quantize(128).save(CHECKOUT / "docs" / made.name, optimize=True)
