"""What the docs' figures come from. README.md says how to run each script."""

import sys
from pathlib import Path

# Some benchmarks train the examples' models. Those are scripts, which import each other by name.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
