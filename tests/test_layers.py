"""What the import contracts in pyproject.toml cannot check."""

import re

import pytest
from helpers import ROOT

CORE = ["run", "build", "plan", "engine", "data", "optim", "checkpoint", "runtime", "store"]


@pytest.mark.parametrize("package", CORE)
def test_the_core_knows_nothing_of_federated_or_lifelong_learning(package):
    """They reach it as plugins, so not even a comment should need to name them."""
    files = sorted((ROOT / "src/segue" / package).rglob("*.py"))
    assert files
    mentions = [
        f"{file.relative_to(ROOT)}:{number}: {line.strip()}"
        for file in files
        for number, line in enumerate(file.read_text("utf-8").splitlines(), 1)
        if re.search("federat|lifelong", line, re.IGNORECASE)
    ]
    assert not mentions
