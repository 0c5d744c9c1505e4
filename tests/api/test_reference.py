"""The API's descriptions of itself."""

import re
import subprocess
import sys
from pathlib import Path

from fitserve.api import limits
from fitserve.api.dialects import unsupported
from fitserve.api.dialects.anthropic import wire as messages
from fitserve.api.dialects.openai import chat
from fitserve.api.dialects.openai import responses_wire as responses
from fitserve.worker.intake.pool import Lanes

MANUAL = Path(__file__).parents[2] / "docs/api.md"


def test_document_refers_only_to_what_it_defines(stage):
    response = stage.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) == schemas.keys()
    assert schemas["ChatRequest"]["required"] == ["messages"]


def test_page_has_every_route_and_loads_nothing(stage):
    page = stage.http.get("/docs").text
    assert all(path in page for path in stage.http.get("/openapi.json").json()["paths"])
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))
    assert not re.search(r"src=|<link|//", page)


def test_manual_names_every_route_refused_field_and_limit(stage):
    manual = MANUAL.read_text()
    refused = (
        unsupported.RAW_PROMPT
        | unsupported.EMBEDDINGS
        | unsupported.RERANKING
        | chat.UNSUPPORTED
        | responses.UNSUPPORTED
        | messages.UNSUPPORTED
    )
    assert [path for path in stage.http.get("/openapi.json").json()["paths"] if f" {path}`" not in manual] == []
    assert [name for name in refused if f"`{name}`" not in manual] == []

    def shown(name, value):
        if name.endswith("_BYTES") and value >= 1024:
            return f"{value // limits.MIB} MiB" if value >= limits.MIB else f"{value // 1024} KiB"
        return f"{value} s" if name.endswith("_SECONDS") else f"{value:,}"

    figures = [shown(name, value) for name, value in vars(limits).items() if name.isupper() and name != "MIB"]
    figures += [shown("_SECONDS", Lanes(lambda: None).slow.seconds)]
    assert [figure for figure in figures if f"| {figure} |" not in manual] == []


def test_front_imports_nothing_heavy():
    check = "import sys, fitserve.api.app; print(*{'numpy', 'PIL', 'llama_cpp'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, check=True).stdout.split() == []
