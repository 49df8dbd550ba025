import pickle

import pytest

from segue import protocols
from segue.protocols import ask


class Costly:
    """A dataset that notes each read of a member."""

    def __init__(self):
        self.reads = []

    @property
    def targets(self):
        self.reads.append("targets")
        return [0, 1]

    @property
    def classes(self):
        self.reads.append("classes")
        return None


class Mixing:
    mixes = True
    draws = False
    other = 1


def test_an_absent_member_has_the_protocols_default():
    transform = ask(protocols.Transform, object())
    assert (transform.draws, transform.mixes, transform.state_dict) == (True, False, None)


def test_a_components_own_member_wins_even_if_it_is_false():
    transform = ask(protocols.Transform, Mixing())
    assert (transform.draws, transform.mixes, transform.rearranges) == (False, True, False)


def test_a_member_outside_the_protocol_cannot_be_read():
    with pytest.raises(AttributeError, match="other"):
        _ = ask(protocols.Transform, Mixing()).other


def test_a_member_is_read_once_and_only_when_asked_for():
    dataset = Costly()
    answers = ask(protocols.Dataset, dataset)
    assert dataset.reads == []
    assert answers.targets is answers.targets and dataset.reads == ["targets"]
    assert [answers.classes, answers.classes] == [None, None] and dataset.reads == ["targets", "classes"]


def test_the_answers_survive_pickling_and_stay_lazy():
    dataset = Costly()
    copied, answers = pickle.loads(pickle.dumps((dataset, ask(protocols.Dataset, dataset))))
    assert dataset.reads == copied.reads == []
    assert answers.targets == [0, 1] and answers.get_batch is None
    assert (dataset.reads, copied.reads) == ([], ["targets"])
