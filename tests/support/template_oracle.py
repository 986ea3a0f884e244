"""Chat templates rendered by shardtune's probe and by transformers, in one form."""

import json

from harness import run
from jinja2 import TemplateError


def chat(messages=(), add_generation_prompt=False, **variables):
    return {"messages": list(messages), "add_generation_prompt": add_generation_prompt, "variables": variables}


def ours(templates, chats):
    """For each template, the {"text": ...} or {"error": ...} of each chat."""
    request = {"templates": [{"special_tokens": {}} | template for template in templates], "chats": chats}
    return json.loads(run("chat_template_probe", stdin=json.dumps(request)).stdout)


def theirs(render, *args, **kwargs):
    """The text, or the error. Only what the template itself raises has words that ours must repeat."""
    try:
        return {"text": render(*args, **kwargs)}
    except Exception as error:
        return {"error": str(error) if type(error) is TemplateError else ""}


def agree(actual, expected):
    if "text" in expected:
        return actual == expected
    return "error" in actual and actual["error"].endswith(expected["error"]) and ", line " in actual["error"]
