"""Where the repository's files lie, and the Python blocks of its pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
DATA = ROOT / "test/python/data"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
