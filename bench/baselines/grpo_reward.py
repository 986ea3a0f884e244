"""The reward of both sides of the GRPO benchmark."""


def variety(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of distinct tokens. It costs nothing, and the completions of a group hardly ever agree in it."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
