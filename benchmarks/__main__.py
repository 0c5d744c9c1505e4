"""`python -m benchmarks [NAME...]` prints each benchmark's results as a Markdown table."""

import sys

from benchmarks.fitting import fitting
from benchmarks.load import fairness, scale, startup
from benchmarks.soak import soak
from benchmarks.speed import draft, speculation, speed

BENCHMARKS = {each.__name__: each for each in (speed, speculation, draft, fairness, startup, scale, fitting, soak)}

if unknown := [name for name in sys.argv[1:] if name not in BENCHMARKS]:
    sys.exit(f"there is no benchmark {unknown[0]!r}; choose from: {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    BENCHMARKS[name]()
