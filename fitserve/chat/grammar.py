"""Write grammars in llguidance's Lark dialect."""

import json

from fitserve.chat.conversation import Schema


def json_grammar(schema: Schema) -> str:
    options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return f"start: %json {json.dumps({**schema, 'x-guidance': options})}"
