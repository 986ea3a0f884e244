"""The rules between the layers under src/: what each may include, and what the engine may link."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# A layer may include itself and the layers on the rows below its own.
ROWS = [
    ["cli", "api"],
    ["studio"],
    ["train", "publish"],
    ["serve", "comparison"],
    ["infer", "report"],
    ["run"],
    ["plan"],
    ["launch", "shadow"],
    ["export", "quorum", "eval"],
    ["reward"],
    ["generate", "recipe"],
    ["step", "data"],
    ["objective", "optim", "checkpoint", "hub"],
    ["shard", "model", "text"],
    ["unit", "comm", "weights"],
    ["ops", "crypto"],
    ["base"],
]
ROW_OF = {layer: index for index, row in enumerate(ROWS) for layer in row}

ENGINE = ["step", "objective", "optim", "shard", "model", "unit", "comm", "weights", "ops", "base"]
# libtorch, by target or by file; the tuned kernels' libraries; fmt, which also works as headers alone; and parts of
# the C library.
ENGINE_LIBRARIES = re.compile(
    r"(.*/lib)?(torch|c10|fmt)(_\w+)?(\.so)?|DNNL::dnnl|hwy::hwy|OpenMP::OpenMP_CXX"
    r"|Threads::Threads|(-l?)?(pthread|dl|m|rt)"
)

INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)/[^>"/]+[>"]')
# A label is the name, then any aliases after a written "\n". It may hold quotes, as libtorch's linker flags do.
GRAPH_NODE = re.compile(r'"(\w+)" \[ label = "(.*?)(?:\\n.*)?", shape = (\w+) \]')
GRAPH_EDGE = re.compile(r'"(\w+)" -> "(\w+)"')
INTERFACE_LIBRARY_SHAPE = "pentagon"


def include_problem(layer: str, folders: list[str]) -> str | None:
    other = folders[0]
    if ".." in folders:
        return "name a header by its path from src/"
    if other == layer or other not in ROW_OF:
        return None
    if ROW_OF[other] <= ROW_OF[layer]:
        return f"{layer} may not include {other}, which is not on a lower row"
    if layer in ENGINE and other not in ENGINE:
        return f"{layer} may not include {other}, which is not part of the engine"
    return None


def include_problems(root: Path, files: list[Path]) -> list[str]:
    problems = []
    for file in (file.relative_to(root) for file in files if file.is_relative_to(root / "src")):
        layer = file.parts[1]
        if layer not in ROW_OF:
            problems.append(f"{file}: {layer} is not a layer; give it a row in tools/layers.py")
            continue
        for number, line in enumerate((root / file).read_text().split("\n"), start=1):
            if (include := INCLUDE.match(line)) and (problem := include_problem(layer, include[1].split("/"))):
                problems.append(f"{file}:{number}: {problem}")
    return problems


def link_problems(graph: str) -> list[str]:
    """Reads the output of `cmake --graphviz`, so it sees a link however it was made."""
    nodes = GRAPH_NODE.findall(graph)
    name_of = {node: name for node, name, _ in nodes}
    interfaces = {name for _, name, shape in nodes if shape == INTERFACE_LIBRARY_SHAPE}
    links = defaultdict(list)
    for user, used in GRAPH_EDGE.findall(graph):
        links[name_of[user]].append(name_of[used])
    engine = ["shardtune_engine", "shardtune_torch"]
    if not any(target in links for target in engine):
        return ["CMake's graph of targets shows no layer of the engine"]

    def foreign_libraries(target: str) -> Iterator[str]:
        for used in links[target]:
            if used in engine or ENGINE_LIBRARIES.fullmatch(used):
                continue
            if used in interfaces:
                yield from foreign_libraries(used)
            else:
                yield used

    return [
        f"{target} links {library}; the engine may link only libtorch and the tuned kernels' libraries"
        for target in engine
        for library in foreign_libraries(target)
    ]
