import os

import pytest
from hypothesis import settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    import parts

    monkeypatch.chdir(tmp_path)
    for record in (parts.LOADED, parts.SEEN, parts.EVENTS):
        record.clear()
