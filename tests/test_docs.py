"""Runs the Python blocks of each page, top to bottom in one namespace."""

import linecache
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text title=\"Output\"\n(.*?)^```)?", re.S | re.M
)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_run_and_print_what_the_page_shows(page, capsys, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for number, (code, shown) in enumerate(BLOCK.findall(page.read_text())):
        # Reports and warnings quote a line, perhaps of an earlier block, and name its file.
        file = f"{page.stem}/{number}/model.py"
        monkeypatch.setitem(linecache.cache, file, (len(code), None, code.splitlines(), file))
        exec(compile(code, file, "exec", dont_inherit=True), vars(module))
        assert capsys.readouterr().out == shown
