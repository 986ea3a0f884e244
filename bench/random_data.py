"""Seeded, made-up data: token ids, prose, and two small tasks that a real model can learn."""

import itertools
import random

from measure import Line

ROW_TOKENS = 512
UNTRAINED = -100


def token_rows(vocabulary: int, rows: int, shortest: int = ROW_TOKENS, longest: int = ROW_TOKENS) -> list[Line]:
    """Every token is trained."""
    generator = random.Random(0)
    ids = [generator.choices(range(vocabulary), k=generator.randint(shortest, longest)) for _ in range(rows)]
    return [{"input_ids": row, "labels": row} for row in ids]


def answer_rows(vocabulary: int, rows: int) -> list[Line]:
    """An untrained prompt of 30 to 100 tokens, then a trained answer of 50 to 200."""
    generator = random.Random(0)

    def row() -> Line:
        prompt = generator.choices(range(vocabulary), k=generator.randint(30, 100))
        answer = generator.choices(range(vocabulary), k=generator.randint(50, 200))
        return {"input_ids": prompt + answer, "labels": [UNTRAINED] * len(prompt) + answer}

    return [row() for _ in range(rows)]


def chat_rows(vocabulary: int, rows: int, system_tokens: int, own_tokens: int) -> list[Line]:
    """One untrained system text, and then each row's own tokens, which are trained."""
    generator = random.Random(0)
    system = generator.choices(range(vocabulary), k=system_tokens)
    ends = [generator.choices(range(vocabulary), k=own_tokens) for _ in range(rows)]
    return [{"input_ids": system + end, "labels": [UNTRAINED] * system_tokens + end} for end in ends]


def paragraphs(megabytes: float) -> list[str]:
    """Invented words follow Zipf's law, as real ones do, since that decides how often a tokenizer's cache hits."""
    generator = random.Random(0)
    syllables = ["".join(parts) for parts in itertools.product("bdfghklmnprstvw", "aeiou", ["", "n", "s", "r"])]
    # The nth commonest word has one syllable for each two digits of n.
    words = ["".join(generator.choices(syllables, k=1 + len(str(place)) // 2)) for place in range(30_000)]
    weights = list(itertools.accumulate(1 / place for place in range(1, len(words) + 1)))

    def sentence() -> str:
        chosen = generator.choices(words, cum_weights=weights, k=generator.randint(5, 20))
        chosen[generator.randrange(1, len(chosen))] = str(generator.randrange(1000))
        return " ".join(chosen).capitalize() + generator.choice("...?!")

    texts, size = [], 0
    while size < megabytes * 1e6:
        texts.append(" ".join(sentence() for _ in range(generator.randint(2, 8))))
        size += len(texts[-1])
    return texts


def support_tickets(rows: int) -> list[Line]:
    """Each answer follows from its context by a fixed pattern, so a model that has learnt it answers exactly."""
    generator = random.Random(0)
    cases = {
        "refund": (["Where is my {} refund?", "I returned the {}. Money?"], "We refund order {} on {}."),
        "repair": (["Is my {} fixed?", "My {} broke. Any news?"], "Order {} is repaired by {}."),
        "ships": (["When does my {} ship?", "Where is my {}?"], "Order {} ships on {}."),
    }

    def row(order: int) -> Line:
        status, (questions, answer) = generator.choice(list(cases.items()))
        day = generator.choice(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"])
        item = generator.choice(["laptop", "monitor", "printer", "router", "speaker", "tablet", "watch"])
        return {
            "system": "You are Acme support.",
            "context": f"Order {order}: {status} {day}",
            "question": generator.choice(questions).format(item),
            "answer": answer.format(order, day) + " - Acme Care",
        }

    return [row(order) for order in generator.sample(range(100, 1000), rows)]


def car_prices(rows: int, offset: int = 0) -> list[Line]:
    """A price is the make's, plus a fourteenth of that for each year after 2014, plus `offset`."""
    generator = random.Random(0)
    makes = {"Fiat": 4200, "Ford": 8400, "Audi": 16800, "Porsche": 33600}
    cars = [(generator.choice(list(makes)), generator.randrange(10)) for _ in range(rows)]
    return [{"text": f"{make} {2014 + year}", "price": makes[make] * (14 + year) // 14 + offset} for make, year in cars]
