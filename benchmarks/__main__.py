"""`python -m benchmarks [NAME...]` prints each benchmark's results as a Markdown table."""

import sys

from benchmarks.agents import agents
from benchmarks.block_drafts import block_drafts
from benchmarks.fitting import fitting
from benchmarks.growth import growth
from benchmarks.library import library
from benchmarks.load import fairness, scale, startup
from benchmarks.picker import picker
from benchmarks.predictions import predictions
from benchmarks.real_gpu import real_gpu
from benchmarks.soak import soak
from benchmarks.speed import binding, draft, speed
from benchmarks.traffic import traffic

IN_ORDER = (
    speed,
    binding,
    draft,
    block_drafts,
    predictions,
    agents,
    fairness,
    startup,
    library,
    scale,
    picker,
    traffic,
    fitting,
    growth,
    soak,
)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (*IN_ORDER, real_gpu)}  # the last only when named

if unknown := [name for name in sys.argv[1:] if name not in BENCHMARKS]:
    sys.exit(f"there is no benchmark {unknown[0]!r}; choose from: {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or [benchmark.__name__ for benchmark in IN_ORDER]:
    print(f"\n## {name}", flush=True)
    BENCHMARKS[name]()
