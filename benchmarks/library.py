"""How long a server takes to start on a library of 100 models, and to list them."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.servers import heading, row
from tests import rig
from tests.models.files import put_in_ollama
from tests.rig.server import serve

MODELS, STARTS = 100, 5
QUANTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16")


def put_in_hub_cache(home: Path, number: int, weights: Path) -> None:
    """As `pull` leaves it."""
    commit, files = f"{number:040}", [f"M{number}-{prefix}{quant}.gguf" for quant in QUANTS for prefix in ("", "UD-")]
    repository, file = home / f"hub/models--org--M{number}-GGUF", f"M{number}-Q4_K_M.gguf"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / file).symlink_to(weights)
    record = {"taken": [{"revision": "main", "commit": commit, "file": file}], "listings": {commit: files}}
    (home / "fitserve/pulled").mkdir(parents=True, exist_ok=True)
    (home / f"fitserve/pulled/org--M{number}-GGUF.json").write_text(json.dumps(record))


def start_and_list(folder: Path, route: str) -> tuple[float, float]:
    """Seconds until it is ready, and until the listing has come."""
    env = {"HOME": str(folder), "HF_HOME": str(folder / "cache"), "OLLAMA_MODELS": str(folder / "ollama")}
    started = time.perf_counter()
    with serve("--library", folder=folder, env=env) as server:
        ready = time.perf_counter() - started
        listing = server.http.get(route).json()
        listed = time.perf_counter() - started
        assert len(listing.get("data") or listing["models"]) == MODELS and not server.workers()
    return ready, listed


def library() -> None:
    heading("Library", "Ready after", "With `/v1/models`", "With `/api/tags`")
    weights = rig.model("llama3-8b")
    for kind in ("Pulled", "Ollama's"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for number in range(MODELS):
                if kind == "Pulled":
                    put_in_hub_cache(folder / "cache", number, weights)
                else:
                    put_in_ollama(folder / "ollama", f"m{number}:8b", weights, f"{number:064}", params={"top_k": 9})
            ready, models = zip(*(start_and_list(folder, "/v1/models") for _ in range(STARTS)), strict=True)
            tags = [start_and_list(folder, "/api/tags")[1] for _ in range(STARTS)]
            row(kind, *(f"{statistics.median(times):.2f} s" for times in (ready, models, tags)))
