"""The real llama.cpp, from the build environment."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import httpx
from harness import BIN
from processes import wait_until
from tokenizers import Tokenizer

TEXTS = [
    "Hello, world! It's 2024; we've paid $1234567.89 (I'M sure).",
    "  two spaces,   then 3  4\n\n\tdef f(x):\r\n        return x**2  # camelCaseWord a/b\n",
    "Grüße aus Köln, 你好世界, привет, 🦙🙂",
]


def program(name):
    environment = re.search("^CMAKE_PREFIX_PATH:.*=(.*)$", (BIN.parent / "CMakeCache.txt").read_text(), re.MULTILINE)
    return Path(environment[1]) / "bin" / name


def tensor_hashes(file):
    listing = subprocess.run(
        [program("llama-gguf-hash"), "--xxh64", file], capture_output=True, text=True, check=True
    ).stdout
    return {name: digest for digest, name in re.findall(r"^\w+ +(\w+) +\S+:(\S+)$", listing, re.MULTILINE)}


def assert_quantised_alike(file, exact, dtype):
    """Every tensor has the bytes that llama-quantize makes of the fp32 file."""
    theirs = file.with_suffix(".theirs")
    done = subprocess.run([program("llama-quantize"), exact, theirs, dtype, "1"], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    wanted = tensor_hashes(theirs)
    assert "token_embd.weight" in wanted
    assert tensor_hashes(file) == wanted


def assert_tokenises_alike(llama, tokenizer_file, texts):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    for text in texts:
        assert llama("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text).ids, text


@contextlib.contextmanager
def serving(file):
    """Yields a function that posts to a llama-server with this model, which listens on a socket file of ours."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        address = f"{folder}/llama.sock"
        command = [program("llama-server"), "-m", file, "--host", address, "--offline", "--no-webui", "--no-warmup"]
        command += ["--jinja", "-c", "256", "-np", "1", "-t", "1", "-dev", "none", "-fit", "off"]
        command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        client = httpx.Client(
            transport=httpx.HTTPTransport(uds=address), base_url="http://localhost", timeout=60, trust_env=False
        )

        def is_ready():
            assert server.poll() is None, Path(log.name).read_text(errors="replace")
            with contextlib.suppress(httpx.TransportError):
                return client.get("/health").is_success

        def post(path, **body):
            response = client.post(path, json=body)
            assert response.is_success, response.text
            return response.json()

        with client, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                wait_until(is_ready)
                yield post
            finally:
                server.kill()
