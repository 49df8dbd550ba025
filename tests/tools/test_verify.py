import pytest
from helpers import config, eventful, write


def test_verify_passes_an_exact_config(cli):
    assert "Verified: 2 stage(s)" in cli("verify", write("c.json", eventful(stages={"a": {}, "b": {}}))).out


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "data.train.transforms=[parts.Drifting]",
            ["data.train.transforms.0 diverged first, in step 4", ".0.shift"],
        ),
        ("data.train.transforms=[parts.unseeded_noise]", ["before any stop"]),
        ("hooks.mine=parts.Forgetful", ["hooks.mine diverged first", "hooks.mine.calls", "state_dict"]),
        ("task.model=parts.CountingNet", ["task.model diverged first", "task.model.calls", "register_buffer"]),
    ],
)
def test_verify_names_the_part_with_hidden_state(cli, override, expected):
    message = cli("verify", write("c.json", config()), override, status=1).err
    assert all(part in message for part in expected), message
