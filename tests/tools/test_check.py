import os

from helpers import config, write


def test_check_prints_the_plan_and_writes_nothing(cli):
    stages = {"head": {"train_only": ["model.head"]}, "full": {"schedule": "cosine", "length": "3 epochs"}}
    printed = cli("check", write("c.json", config(stages=stages))).out
    assert all(part in printed for part in ("train 20  12 ", "batch 6", "3 epochs", "█▇", "27", "of 67", "from head"))
    assert os.listdir() == ["c.json"]


class Pairwise:
    compares_samples = True

    def __call__(self, outputs, targets):
        return (outputs @ outputs.T).mean()


def test_check_warns_of_a_loss_that_compares_samples(cli):
    path = write("c.json", config(task__losses={"pairs": "test_check.Pairwise"}))
    assert not cli("check", path).err
    assert "task.losses.pairs compares samples" in cli("check", path, "data.train.micro_batch_size=2").err
