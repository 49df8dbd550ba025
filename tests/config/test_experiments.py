from helpers import command, write


def test_an_experiment_of_ones_own_is_named_like_a_built_in():
    write("mine.py", "import segue\n@segue.register('experiment', 'short')\ndef short():\n    return {'length': 7}\n")
    assert "length: 7" in command("show", "short", "imports=mine").stdout
    assert "length: 7" in command("show", write("on.yaml", "imports: [mine]\n_base_: short\n")).stdout
