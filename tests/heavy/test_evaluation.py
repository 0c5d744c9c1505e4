"""lm-evaluation-harness scores a task through /v1/completions, and gets what transformers computes."""

import json
import os
import subprocess

import numpy as np

from tests.heavy.converted import python_with, reference_log_likelihoods, text_model
from tests.heavy.support import MAY_BUILD_MODELS, ONE_THREAD
from tests.rig.server import serve

pytestmark = MAY_BUILD_MODELS

HARNESS = ("lm-eval[api]==0.4.13", "transformers==4.57.6")
SHOTS = "Question: What is two and two?\nAnswer: four\n\nQuestion: What do bees make?\nAnswer: honey\n\n" * 2
CHAT = "<|im_start|>user\nSay only: yes<|im_end|>\n<|im_start|>assistant\nYou asked. My answer is"
QUESTIONS = {
    "The capital of France is": ["Paris", "Madrid", "a large green banana"],
    "Water freezes at a temperature of": ["zero degrees Celsius", "one hundred degrees Celsius", "Tuesday"],
    f"{SHOTS}Question: What colour is grass?\nAnswer:": ["green", "red", "東京 is far away"],
    "def add(a, b):\n    return": ["a + b", "a - b", "the cat"],
    "Crème brûlée is a kind of": ["dessert", "engine", "naïve café"],
    CHAT: ["yes.", "no.", "perhaps."],  # the likeliest token after these ends the answer
}
TASK = {
    "task": "small",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "right",
    "metric_list": [{"metric": "acc"}],
}


def harness_log_likelihoods(url, tokenizer, folder):
    rows = [{"question": question, "choices": choices, "right": 0} for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "small.yaml").write_text(json.dumps(TASK))
    model_args = f"base_url={url}/v1/completions,model=any,tokenizer={tokenizer}"
    command = [python_with("harness", HARNESS), "-m", "lm_eval", "--model", "local-completions"]
    command += ["--model_args", model_args, "--tasks", "small.yaml", "--batch_size", "4"]
    command += ["--log_samples", "--output_path", "results"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    subprocess.run(command, cwd=folder, env=env, check=True)
    [samples] = folder.glob("results/*/samples_*.jsonl")
    scored = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [float(log_likelihood) for sample in scored for log_likelihood, _ in sample["filtered_resps"]]


def test_the_harness_gets_the_log_likelihoods_of_transformers(tmp_path):
    path, tokenizer = text_model()
    with serve(path, ONE_THREAD, "--context=1024", folder=tmp_path) as server:
        scores = harness_log_likelihoods(server.url, tokenizer, tmp_path)
    pairs = [(question, f" {choice}") for question, choices in QUESTIONS.items() for choice in choices]
    np.testing.assert_allclose(scores, reference_log_likelihoods(pairs), rtol=0.02)
