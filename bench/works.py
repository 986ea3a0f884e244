"""What the comparison with PyTorch trains, and its rows. Those are token ids, so that both sides get the same."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gsm8k_trial import CHAT_MODEL, first_rows
from measure import Line, scratch_folder, shardtune
from random_data import ROW_TOKENS, answer_rows, chat_rows, token_rows

SYSTEM_TOKENS = 300


@dataclass(frozen=True)
class Work:
    lora_rank: int = 0
    ranks: int = 1
    rows_per_rank: int = 2
    row_tokens: int = ROW_TOKENS
    kind: Literal["texts", "answers", "chats"] = "texts"  # Texts are trained whole. Answers differ in length.

    @property
    def batch(self) -> int:
        return self.rows_per_rank * self.ranks

    @property
    def title(self) -> str:
        trained = f"LoRA rank {self.lora_rank}" if self.lora_rank else "All weights"
        ranks = f"{self.ranks} ranks of " if self.ranks > 1 else ""
        rows = "questions with answers" if self.kind == "answers" else f"x {self.row_tokens:,} tokens"
        system = f" behind a shared {SYSTEM_TOKENS}" if self.kind == "chats" else ""
        return f"{trained}, {ranks}{self.rows_per_rank} {rows}{system}"

    def rows(self, vocabulary: int, steps: int, gsm8k: Path | None) -> list[Line]:
        count = self.batch * steps
        if self.kind == "texts":
            return token_rows(vocabulary, count, self.row_tokens, self.row_tokens)
        if self.kind == "chats":
            return chat_rows(vocabulary, count, SYSTEM_TOKENS, self.row_tokens)
        if not gsm8k:
            return answer_rows(vocabulary, count)
        with scratch_folder() as folder:
            settings = [f"model={CHAT_MODEL}", f"data.train={first_rows(gsm8k, 'train', count, folder)}"]
            lines = shardtune("data", *settings, "data.template=none", "--json")
        return [json.loads(line) for line in lines.splitlines()]


WORKS = {
    "full": Work(),
    "lora": Work(lora_rank=16),
    "answers": Work(lora_rank=16, rows_per_rank=8, kind="answers"),
    "sharded": Work(ranks=2),
    "chats": Work(lora_rank=16, rows_per_rank=16, row_tokens=50, kind="chats"),
    "long": Work(lora_rank=16, rows_per_rank=1, row_tokens=8192),
}
