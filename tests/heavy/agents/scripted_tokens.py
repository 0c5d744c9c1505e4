"""Run inside a worker: it writes the answers in $SCRIPT/answers, since no model here can steer an agent.

All else is real, the cache and any grammar included. Each prompt is added to $SCRIPT/prompts.
"""

import json
import os
import re
from pathlib import Path

from fitserve.engine.model import Model
from fitserve.protocol.tokens import Text

FOLDER = Path(os.environ["SCRIPT"])
ASKS_FOR_A_SUMMARY = re.compile(
    r"(?i)summar(?:y|ize) (?:of )?(?:the|this|our)|context checkpoint|anchored summary|only summarize"
)
SUMMARY = "<summary>The notes were read, and what is left is to finish.</summary>"
make_sequence = Model.sequence


def answer_to(prompt):
    if ASKS_FOR_A_SUMMARY.search(prompt.rpartition("<|im_start|>user")[2]):
        return "summary", SUMMARY
    if "<tools>" not in prompt:
        return "aside", "A title"
    answers = json.loads((FOLDER / "answers").read_text())
    (FOLDER / "answers").write_text(json.dumps(answers[1:] or answers))
    return "turn", answers[0]


def scripted_sequence(model, order, *more):
    sequence, vocabulary = make_sequence(model, order, *more), model.file.vocabulary
    prompt = b"".join(map(vocabulary.piece, order.prompt.ids)).decode()
    kind, text = answer_to(prompt)
    with (FOLDER / "prompts").open("a") as log:
        print(json.dumps({"kind": kind, "text": prompt}), file=log)
    thought = "I know what to do.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    tokens = iter([*vocabulary.tokenize([Text(thought + text, True)]), min(vocabulary.end_ids)])
    extend = sequence.extend

    def extend_by_script(logits):
        logits[next(tokens)] = 1e4
        return extend(logits)

    sequence.extend = extend_by_script
    return sequence


Model.sequence = scripted_sequence
