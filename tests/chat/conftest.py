from functools import cache

import pytest

from fitserve.chat import template

_probe_once = cache(template.probe_template)


@pytest.fixture(autouse=True)
def compile_every_template_once(monkeypatch):
    monkeypatch.setattr(template, "probe_template", _probe_once)
