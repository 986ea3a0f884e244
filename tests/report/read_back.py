"""Reads records with the trackers' own libraries, in their environment. Each line of JSON is answered with one."""

import json
import struct
import sys
from pathlib import Path


def mlflow_runs(url, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(url)
    found = client.get_experiment_by_name(experiment)
    return [
        {
            "name": run.info.run_name,
            "status": run.info.status,
            "params": run.data.params,
            "tags": run.data.tags,
            "curves": {
                name: sorted([point.step, point.value] for point in client.get_metric_history(run.info.run_id, name))
                for name in run.data.metrics
            },
        }
        for run in (client.search_runs([found.experiment_id]) if found else [])
    ]


def entries_in(data):
    """The file is a LevelDB log behind a header of 7 bytes. An entry may span blocks."""
    block, at, entry = 32768, 7, b""
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        entry += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield entry
            entry = b""


def wandb_file(path):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = {"rows": [], "summary": {}, "kinds": []}
    for record in map(Record.FromString, entries_in(Path(path).read_bytes())):
        found["kinds"].append(record.WhichOneof("record_type"))
        if record.HasField("run"):
            run = record.run
            found |= {"id": run.run_id, "project": run.project, "name": run.display_name, "entity": run.entity}
            found["config"] = values(run.config.update)
        elif record.HasField("history"):
            found["rows"].append(values(record.history.item))
        elif record.HasField("summary"):
            found["summary"] |= values(record.summary.update)
        elif record.HasField("exit"):
            found["exit_code"] = record.exit.exit_code
    return found


if __name__ == "__main__":
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps({"mlflow_runs": mlflow_runs, "wandb_file": wandb_file}[function](*arguments)), flush=True)
