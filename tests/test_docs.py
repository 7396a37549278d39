"""Run the manual's Python blocks, each page in one namespace."""

import re
from pathlib import Path

import pytest

from nag_jax import Status

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if blocks(page)]
CASES = [(page, False) for page in sorted(PAGES)] + [(ROOT / "docs/recipes.md", True)]


@pytest.mark.several_devices
@pytest.mark.parametrize(
    ("page", "with_flax"), CASES, ids=lambda x: getattr(x, "name", x)
)
def test_code_blocks_run(page, with_flax):
    setup, *others = blocks(page)
    chosen = [block for block in others if ("from flax" in block) == with_flax]
    if with_flax:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    namespace = {}
    for block in (setup, *chosen):
        exec(compile(block, page.name, "exec"), namespace)


def test_every_status_is_explained():
    text = (ROOT / "docs/status.md").read_text("utf-8")
    assert [status.name for status in Status if f"`{status.name}`" not in text] == []
