import json

import parts
from helpers import ids, write
from PIL import Image

import segue


def test_peek_gives_the_batch_of_a_step(cli):
    path = write("c.json", ids("parts.Ids", 4, data__train__subset=[9, 8, 7, 3, 2, 1]))
    segue.train(path)
    assert json.loads(cli("peek", path, "--step=3").out)["indices"] == parts.SEEN[2][1]
    assert "count from 1 to 10" in cli("peek", path, "--step=11", status=2).err
    pictures = [json.loads(cli("peek", "digits", "--step=30").out)["picture"] for _ in range(2)]
    assert pictures == ["digits-step-30.png", "digits-step-30-2.png"] and Image.open(pictures[0]).size == (800, 904)
