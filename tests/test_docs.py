"""Runs the Python blocks of each page, top to bottom in one namespace."""

import linecache
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILE = "model.py"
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
    for code, shown in BLOCK.findall(page.read_text()):
        # Reports and warnings quote the line, by this file name.
        monkeypatch.setitem(linecache.cache, FILE, (len(code), None, code.splitlines(), FILE))
        exec(compile(code, FILE, "exec", dont_inherit=True), vars(module))
        assert capsys.readouterr().out == shown
