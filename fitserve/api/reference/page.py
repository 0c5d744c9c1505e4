"""The OpenAPI document as one page that needs no script and loads nothing."""

import json
from importlib.resources import files

import jinja2

from fitserve.api.reference.openapi import Json

BOUNDS = {
    "minimum": "at least {:,}",
    "maximum": "at most {:,}",
    "maxItems": "at most {:,} entries",
    "maxLength": "at most {:,} characters",
}
TECHNICAL_BOUND = 2**31 - 1  # from here on a bound only says what an integer can hold


def reference_page(document: Json) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["notes"] = _notes
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(document)


def _notes(field: Json) -> str:
    variants = [field, *field.get("anyOf", ())]
    notes = [variant["description"] for variant in variants if "description" in variant]
    facts = [
        phrase.format(variant[bound])
        for variant in variants
        for bound, phrase in BOUNDS.items()
        if abs(variant.get(bound, TECHNICAL_BOUND)) < TECHNICAL_BOUND
    ]
    if field.get("default") not in (None, [], {}):
        facts.append(f"by default {json.dumps(field['default'])}")
    return " ".join([*notes, f"{', '.join(facts).capitalize()}."] if facts else notes)
