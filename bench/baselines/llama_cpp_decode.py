"""Decodes several texts at once with llama.cpp, greedily, and prints how long that took once the prompts were in."""

import argparse
import json
import time
from pathlib import Path

import llama_cpp
import numpy as np

type Token = tuple[int, int, int]  # The text, the position and the id.


class Decoder:
    def __init__(self, gguf: Path, texts: int, length: int, threads: int, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(gguf), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {gguf}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = texts * length
        settings.n_seq_max = texts
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.batch = llama_cpp.llama_batch_init(texts * length, 0, 1)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def next_ids(self, tokens: list[Token], last_position: int) -> list[int]:
        """One pass, and the likeliest id after each text."""
        batch = self.batch
        batch.n_tokens = len(tokens)
        for row, (text, position, token) in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, position == last_position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, text
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        ends = [row for row, (_, position, _) in enumerate(tokens) if position == last_position]
        logits = (llama_cpp.llama_get_logits_ith(self.context, row) for row in ends)
        return [int(np.ctypeslib.as_array(row, (self.vocabulary,)).argmax()) for row in logits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("prompts", type=Path, help="JSON: lists of ids, all of one length")
    parser.add_argument("--tokens", type=int, required=True, help="passes after the one over the prompts")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--flash-attention", action="store_true")
    arguments = parser.parse_args()
    prompts = json.loads(arguments.prompts.read_text())
    known, length = len(prompts[0]), len(prompts[0]) + arguments.tokens
    decoder = Decoder(arguments.gguf, len(prompts), length, arguments.threads, arguments.flash_attention)
    ids = decoder.next_ids([(text, *token) for text, own in enumerate(prompts) for token in enumerate(own)], known - 1)
    start = time.perf_counter()
    for position in range(known, length):
        ids = decoder.next_ids([(text, position, token) for text, token in enumerate(ids)], position)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "system": llama_cpp.llama_print_system_info().decode()}))


if __name__ == "__main__":
    main()
