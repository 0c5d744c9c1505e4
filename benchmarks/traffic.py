"""Send the costliest requests that the limits allow to a default server in containers of 1, 3 and 8 GiB."""

import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.servers import heading, row
from tests.rig import flood

LIMITS_GIB = (1, 3, 8)


def traffic() -> None:
    cells = defaultdict(list)
    for limit in LIMITS_GIB:
        with tempfile.TemporaryDirectory() as scratch, flood.contained(Path(scratch), 1024 * limit) as (server, pod):
            context = server.status()["models"][0]["effective"]["context"]
            cells["Nothing, with a full prompt cache"].append(f"{pod.peak // flood.MIB:,} (context {context:,})")
            for label, wave in (flood.WAVES | {"All of these": flood.all_at_once}).items():
                pod.peak = 0
                statuses = ", ".join(sorted(map(str, wave(server))))
                cells[label].append(f"{pod.peak // flood.MIB:,} ({statuses})")
            restarts = server.status()["models"][0]["worker_restarts"]
            cells["Kills and worker restarts"].append(str(pod.kills + restarts))
    heading("Sent at once", *(f"{limit} GiB" for limit in LIMITS_GIB))
    for label, figures in cells.items():
        row(label, *figures)
