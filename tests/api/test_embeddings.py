"""The forms of /v1/embeddings. The scripted vector is (the input's length, 0.5)."""

import pytest


@pytest.mark.parametrize("encoding", [{"encoding_format": "float"}, {}], ids=["float", "base64"])
@pytest.mark.parametrize(
    ("given", "lengths"), [("abc", [3]), (["a", "bc"], [1, 2]), ([7, 8], [2]), ([[7], [8, 9, 10]], [1, 3])]
)
def test_inputs_and_encodings(stage, given, lengths, encoding):
    # Strict validation would see the base64 before the client has decoded it.
    client = stage.client.copy(_extra_kwargs={"_strict_response_validation": bool(encoding)})
    answer = client.embeddings.create(model="sizer", input=given, dimensions=2, **encoding)
    assert [(one.index, one.embedding) for one in answer.data] == [(i, [n, 0.5]) for i, n in enumerate(lengths)]
    assert answer.usage.prompt_tokens == sum(lengths)
