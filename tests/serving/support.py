"""What the tests of a running server share.

Each takes seconds. `make test` runs the fifteen that show best what fitserve is for; mark any other `slow`.
"""

import os

import pytest

from tests import rig
from tests.rig.story import serve_truthfully

ALPHABET = " a b c d e f g h i j k l m n o p q r s t u v w x y z"  # one token a letter; the real model carries on
NO_END = dict.fromkeys(("128001", "128008", "128009"), -100)


def slow(*values):
    """One case of a parametrized test that `make test` leaves to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def hollow(folder, model, *flags, mib="16303", knobs=None, **options):
    env = rig.gpu_environment(mib, folder, hollow=True, **(knobs or {}))
    return serve_truthfully(rig.model(model), "--threads=1", *flags, folder=folder, env=env, **options)


def real(folder, *flags, mib=None, knobs=None, **options):
    """Without speculation, which would finish an alphabet before a test could interrupt it."""
    env = rig.gpu_environment(mib, folder, hollow=False, **(knobs or {})) if mib else None
    return serve_truthfully(
        rig.model("smollm2-135m"), "--threads=1", "--speculation=0", *flags, folder=folder, env=env, **options
    )


def complete(server, prompt=ALPHABET * 2, tokens=4, model="any", **fields):
    return server.client.completions.create(
        model=model, prompt=prompt, max_tokens=tokens, **{"temperature": 0} | fields
    )


def stream(server, prompt=ALPHABET * 2, tokens=60, **fields):
    """The client's strict types forbid the null `finish_reason` that every completion stream has."""
    client = server.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    return client.completions.create(
        model="any", prompt=prompt, max_tokens=tokens, stream=True, **{"temperature": 0} | fields
    )


def read(chunks, interrupt=None, after=10):
    """The whole text. `interrupt` is called once, when `after` characters have come."""
    text = ""
    for chunk in chunks:
        text += "".join(choice.text for choice in chunk.choices)
        if interrupt and len(text) >= after:
            interrupt, _ = None, interrupt()
    assert interrupt is None, "the answer ended before it could be interrupted"
    return text


def steer(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def effective(server, metric):
    return server.metric(metric, stage="effective")


def kill_worker(server):
    (worker,) = server.workers()
    worker.kill()
    return worker


def in_workers(folder, code):
    """The environment under which each worker runs `code` first, for faults that the simulated GPU cannot stage."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif 'fitserve.engine' in sys.orig_argv:\n    exec({code!r})\n"
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
