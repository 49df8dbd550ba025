"""The golden configs, and what is recorded of a run of one. It works under every release."""

import json
from pathlib import Path

from ruamel.yaml import YAML
from safetensors.torch import load_file

FOLDER = Path(__file__).with_name("golden")
CONFIGS = sorted(FOLDER.glob("[!_]*.yaml"))


def summarise(run, data):
    """The resolved config, each stage's identity and the log, without the places of this machine."""
    text = Path(run, "config.yaml").read_text().replace(str(data), "GOLDEN_DATA")
    config = YAML(typ="safe", pure=True).load(text)
    del config["import_paths"]
    records = {path.parent.name: json.loads(path.read_text()) for path in sorted(run.glob("stages/*/stage.json"))}
    return {
        "config": config,
        "identities": {stage: record["identity"] for stage, record in records.items()},
        "log": [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()],
    }


def final_weights(run):
    return load_file(Path(run, "model.safetensors"))
