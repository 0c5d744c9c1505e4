"""What the heavy tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

MAY_BUILD_MODELS = pytest.mark.timeout(900)  # the first test on a machine installs torch and converts
MIB = 2**20
ONE_THREAD = "--threads=1"  # more only slow each other down on a busy machine


def fitserve(*args: object, folder: Path, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FITSERVE_")}
    environment |= {"FITSERVE_STATE_DIR": str(folder / "state")} | (env or {})
    command = [sys.executable, "-m", "fitserve", *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def plan(*args: object, folder: Path, env: dict[str, str] | None = None) -> dict[str, Any]:
    result = fitserve("plan", "--json", *args, folder=folder, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def planned_bytes(document: dict[str, Any], device: str) -> int:
    (usage,) = (usage for usage in document["memory"] if usage["device"] == device)
    return usage["weights"] + usage["cache"] + usage["compute"]
