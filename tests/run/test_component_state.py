import pytest
from helpers import assert_same_bits, config, stop_at
from setups import FEDERATED

import segue


class Counting:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Share(Counting):
    def __call__(self, updates):
        self.count += 1
        return 1 / (1 + self.count)


class Damped(Counting, segue.FederatedMethod):
    def merge(self, server, replies):
        super().merge(server, replies)
        self.count += 1
        server.move_to({key: value / (1 + 0.1 * self.count) for key, value in server.weights.items()})


@pytest.mark.parametrize(
    "changes",
    [
        {"average": "test_component_state.Share", "length": 4},
        FEDERATED | {"federation__method": "test_component_state.Damped"},
    ],
)
def test_any_component_with_state_resumes(changes):
    segue.train(config(**changes), out="whole")
    stop_at(config(**changes), "run", 2)
    segue.train(config(**changes), out="run")
    assert_same_bits("whole", "run")
