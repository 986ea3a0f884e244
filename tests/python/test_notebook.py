"""The package under a real Jupyter kernel."""

import asyncio
import json
import sys

import nbformat
import pytest
from harness import ROOT
from nbclient import NotebookClient
from python_package import site_folder


@pytest.fixture(autouse=True)
def kernel_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site_folder()))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def client_for(notebook, **options):
    client = NotebookClient(notebook, timeout=600, **options)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    return client


def text_of(cell, stream):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def test_the_example_teaches_the_real_model(smollm2, tmp_path):
    notebook = nbformat.read(ROOT / "examples/fine_tune.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    client_for(notebook).execute()
    assert "<mark>" in str([cell.outputs for cell in cells])
    assert [text_of(cell, "stderr") for cell in cells] == [""] * len(cells)
    (run,) = (tmp_path / "runs").glob("SmolLM2*")
    lines = (run / "eval.jsonl").read_text().splitlines()
    first, last = (json.loads(line) for line in (lines[0], lines[-1]))
    assert last["loss"] < first["loss"] / 2 and last["shouts"] > first["shouts"]


def test_a_cell_shows_progress_and_warnings_and_its_interrupt_saves(letters, rows, tmp_path):
    code = f"""
import shardtune
shardtune.train({str(letters)!r}, {rows}, output="run", train={{"steps": 10**6}}, lora={{"alpha": 3}})
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    client = client_for(notebook, allow_errors=True)
    bars = []
    process_message = client.process_message

    def interrupt_at_third_bar(message, *rest):
        bar = message["content"].get("data", {}).get("text/html", "")
        if "<progress" in bar and "loss" in bar:
            bars.append(bar)
            if len(bars) == 3:
                asyncio.ensure_future(client.km.interrupt_kernel())
        return process_message(message, *rest)

    client.process_message = interrupt_at_third_bar
    (cell,) = client.execute().cells
    assert len(set(bars)) == len(bars) >= 3
    assert [output.output_type for output in cell.outputs].count("display_data") == 1
    assert cell.outputs[-1].ename == "KeyboardInterrupt"
    assert text_of(cell, "stderr").startswith("warning: lora.alpha has no effect")
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    printed = text_of(cell, "stdout")
    assert "trained parameters" in printed and f"run/checkpoints/{checkpoint.name}" in printed
    assert "\x1b" not in printed and "tokens/s" not in printed
