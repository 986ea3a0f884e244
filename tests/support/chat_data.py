"""Data files, tokenizer folders and the `data` verb, for the tests of how text becomes samples."""

import json
from pathlib import Path

from harness import shardtune, unwrapped
from vocabularies import prose


def write(path, contents):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*contents):
    """User and assistant in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def alpaca_rows(count):
    """Tasks of unequal length, of which every third has an input."""
    return [
        {
            "instruction": prose(3 + i % 5, i),
            "input": prose(3, 100 + i) * (i % 3 == 1),
            "output": prose(2 + i % 7, 200 + i),
        }
        for i in range(count)
    ]


def reference_tokenizer(folder: Path):
    """transformers' generic class, which follows tokenizer.json where its Llama class would rebuild it."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder, clean_up_tokenization_spaces=False)


def run_data(model, file, *arguments, **options):
    result = shardtune("data", f"model={model}", f"data.train={file}", *arguments, **options)
    result.stderr = unwrapped(result.stderr)
    return result


def samples_and_log(model, file, *overrides):
    result = run_data(model, file, *overrides, "--json")
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def samples(model, file, *overrides):
    return samples_and_log(model, file, *overrides)[0]


def trained_runs(sample):
    """The ids of each unbroken run of trained tokens."""
    runs, previous = [], -100
    for token, label in zip(sample["input_ids"], sample["labels"], strict=True):
        if label != -100:
            assert label == token
            if previous == -100:
                runs.append([])
            runs[-1].append(token)
        previous = label
    return runs
