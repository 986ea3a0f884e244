"""The template language, against Jinja as transformers configures it."""

import copy
import random
import sys
import unicodedata
from pathlib import Path

import pytest
from template_oracle import agree, chat, ours, theirs
from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "s": "héllo wörld😀",
    "odd": "\u3000\x1c a\u00a0b\u200b \r\n\x00\x7f\x85\u2028c\ue000\U000e0001\t ",
    "xs": [3, 1, 2],
    "nested": [[1, 2], [3]],
    "d": {"b": [1, {}], "a": 1.5, "_hidden": None},
    "schema": {"type": "array", "items": {"enum": ["a", []]}, "update": 1},
    "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 30}, {"name": "Cy", "age": 4}],
}


def jinja(source, variables):
    # Some of Jinja's filters change a list that they fail on.
    return render_jinja_template([[]], chat_template=source, **copy.deepcopy(variables))[0][0]


def render(sources, variables=VARIABLES):
    return [result for [result] in ours([{"source": source} for source in sources], [chat(**variables)])]


def check(sources, variables=VARIABLES):
    results = zip(sources, render(sources, variables), (theirs(jinja, s, variables) for s in sources), strict=True)
    wrong = [f"{source!r}: {mine} != {other}" for source, mine, other in results if not agree(mine, other)]
    assert not wrong, "\n".join(wrong)


def snippets():
    for line in Path(__file__).with_name("jinja_snippets.txt").read_text().splitlines():
        text = line.replace("⏎", "\n")
        if text.startswith("= "):
            yield from ("{{ " + expression + " }}" for expression in text[2:].split(" ; "))
        elif text and not text.startswith("#"):
            yield text


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_snippets():
    check(list(snippets()))


def test_white_space_around_random_tags():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "\f", "a", "}"], k=rng.randrange(4)))

    def tag(opener, inside, closer, closing_signs=("", "", "-", "+")):
        return f"{opener}{rng.choice(['', '', '-', '+'])} {inside} {rng.choice(closing_signs)}{closer}{text()}"

    pieces = [
        lambda: tag("{{", "1", "}}", ["", "-"]),
        lambda: tag("{#", "{{ \n", "#}"),
        lambda: tag("{%", "if true", "%}") + tag("{%", "endif", "%}"),
        lambda: tag("{%", "raw", "%}", ["", "-"]) + rng.choice(["", "{{ {% x %}"]) + tag("{%", "endraw", "%}"),
    ]
    check([text() + "".join(piece() for piece in rng.choices(pieces, k=rng.randrange(4))) for _ in range(1000)])


def test_random_numbers_print_as_in_python():
    rng = random.Random(0)
    numbers = [round(rng.uniform(-10, 10), rng.randrange(18)) * 10.0 ** rng.randint(-20, 20) for _ in range(1000)]
    check(["{{ xs }}", "{{ xs|tojson }}", "{{ xs|map('round', 3)|list }}"], {"xs": numbers + [5e-324, -(2**63)]})


def test_every_character_has_pythons_case_and_class():
    # The case of these changed after the Unicode 15.1 of Python 3.13, and utf8proc is newer.
    newer = "\u019b\u0264\u0295\ua7d3\ua7d5"
    everything = (chr(code) for code in range(sys.maxunicode + 1))
    known = [c for c in everything if unicodedata.category(c) not in ("Cn", "Co", "Cs", "Lo") and c not in newer]
    calls = ["upper", "lower", "title", "isspace", "isalpha", "isalnum", "splitlines"]
    sources = ["{% for c in cs %}{{ c." + call + "() }}\0|{% endfor %}" for call in calls]
    for call, result in zip(calls, render(sources, {"cs": known}), strict=True):
        parts = zip(known, result["text"].split("\0|"), strict=False)
        assert [c for c, part in parts if part != str(getattr(c, call)())] == [], call


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n{{ raise_exception('Roles must alternate') }}", "line 2: Roles must alternate"),
        ("a\r\n\r\n{{ missing.role }}", "line 3: 'missing' is undefined"),
        ("{# a\nb -#}\n\n{{ 'a\nb'\n + none }}", "line 6: cannot add str and None"),
        ("{% macro m() %}\n{{ 1 / 0 }}{% endmacro %}\n{{ m() }}", "line 2: division by zero"),
        ("\n{% for x in xs %}\n{% if x %}{% endif %}\n", "line 2: this block is never closed with {% endfor %}"),
        ("\n\n{{ xs[1 }}", "line 3: expected ']' but found '}}'"),
        ("\n{{ xs.append(1) }}", "line 2: 'append' is not allowed"),
        # Jinja can do these.
        ("\n{% include 'a' %}", "line 2: {% include %} is not supported"),
        ("\n{% for x in xs recursive %}{% endfor %}", "line 2: a recursive loop is not supported"),
        ("\n{% macro m() %}{{ varargs }}{% endmacro %}", "line 2: 'varargs' in a macro is not supported"),
        ("\n{{ s|wordwrap }}", "line 2: 'wordwrap' is not supported"),
        ("\n{{ s.swapcase() }}", "line 2: 'swapcase' is not supported"),
        ("\n{{ '{:>3}'.format(1) }}", "line 2: the format field {:>3} is not supported"),
        ("\n{{ 2 ** 64 }}", "line 2: an integer beyond 64 bits is not supported"),
        ("\n{{ schema.items }}", "line 2: printing a function is not supported"),
    ],
)
def test_an_error_has_its_line(source, message):
    [result] = render([source])
    assert result["error"].startswith(f"template, {message}")


def repeated(statement):
    return "{% set ns = namespace(x='a') %}{% for i in range(1000) %}" + statement + "{% endfor %}"


RUNAWAYS = {
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "too deeply"),
    "brackets": ("{{ " + "(" * 100_000 + " }}", "too deeply"),
    "signs": ("{{ " + "-" * 100_000 + "1 }}", "too deeply"),
    "blocks": ("{% if 1 %}" * 10_000, "too deeply"),
    "chain": ("{{ 1" + "|abs" * 100_000 + " }}", "too long"),
    "range": ("{{ range(10 ** 18)|length }}", "at most 100,000"),
    "text": ("{{ 'ab' * 10 ** 18 }}", "256 MiB"),
    "nesting": (repeated("{% set ns.x = [ns.x] %}"), "too deeply"),
    "doubling": (repeated("{% set ns.x = [ns.x, ns.x] %}"), "items"),
    "loops": ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "still running"),
    "heavy turns": ("{% for a in range(99999) %}{% set b = range(99999) %}{% endfor %}", "2 GiB"),
    "long texts": ("{% set s = 'ab' * 10 ** 7 %}{% for a in range(99999) if 'c' in s %}{% endfor %}", "2 GiB"),
    "many texts": ("{{ (['ab' * 10 ** 7] * 9999)|map('replace', 'c', '')|list|length }}", "2 GiB"),
    "quadratic filter": ("{{ range(99999)|unique|list|length }}", "2 GiB"),
    "kept loop": (repeated("{% set ns.x = loop %}") + "{{ ns.x.length }}", "after its end"),
    "kept macro": (repeated("{% macro m() %}{% endmacro %}{% set ns.x = m %}") + "{{ ns.x() }}", "has ended"),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_an_error(name):
    source, message = RUNAWAYS[name]
    [result] = render([source])
    assert result["error"].startswith("template, line 1: ") and message in result["error"]
