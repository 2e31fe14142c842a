"""Running the manual's code blocks."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"  # ranks import this file through a link


def run_block(page, heading, **names):
    """Run the code under that heading, which finds `names` defined. Returns the names as it leaves them."""
    before, section = (DOCS / page).read_text().split(f"\n## {heading}\n")
    [block] = re.finditer(r"```python\n(.*?)```", section.split("\n## ")[0], re.DOTALL)
    lines_above = before.count("\n") + 2 + section.count("\n", 0, block.start(1))  # for tracebacks to quote the page
    exec(compile("\n" * lines_above + block[1], str(DOCS / page), "exec"), names)
    return names
