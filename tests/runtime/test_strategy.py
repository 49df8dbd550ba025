from helpers import scripted, weights

import segue


class Halving(segue.Strategy):
    def backward(self, loss, only):
        super().backward(loss / 2, only)


def double(parameters):
    for parameter in parameters:
        parameter.grad *= 6


def test_a_users_strategy_and_gradient_transform():
    segue.train(scripted(runtime__strategy=Halving, gradient_transforms=[double]), out="run")
    assert weights("run")["weight"].item() == 9
