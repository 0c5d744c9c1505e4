"""`helm test`: the server at the given URL is ready, and its first model computes."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def ask(path: str, **body: object) -> dict:
    key = os.environ.get("FITSERVE_API_KEY", "").split(",")[0].strip()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urlopen(Request(sys.argv[1] + path, json.dumps(body).encode() if body else None, headers)) as response:
        return json.load(response)


def compute(model: str) -> dict:
    try:
        return ask("/v1/completions", model=model, prompt="Hello", max_tokens=4)
    except HTTPError as error:
        if error.code != 400:
            raise
        return ask("/v1/embeddings", model=model, input="Hello")  # it is no model that writes


try:
    ask("/readyz")
    model = ask("/v1/models")["data"][0]["id"]
    print(f"{model} answered: {compute(model)['usage']}")
except HTTPError as error:
    sys.exit(f"{error.url}: {error.code} {error.read().decode()}")
