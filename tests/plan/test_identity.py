from helpers import config, refusal
from setups import FEDERATED

import segue
from segue.config.loading import load
from segue.plan.identity import identity_settings
from segue.tools.report.page import write_report


def test_writing_out_a_default_component_changes_no_identity():
    spelt = {"schedule": "constant", "loop": "standard", "data__train__collate": "stack"}
    one, other = (config(**FEDERATED), config(**FEDERATED, **spelt, federation__method="fedavg"))
    assert identity_settings(load(one).stages[0].settings) == identity_settings(load(other).stages[0].settings)


def test_a_refusal_and_a_report_show_just_what_changed():
    settings = config(length=1, optimizer={"type": "adamw", "lr": 0.003})
    segue.train(settings, out="run")
    assert "optimizer.lr: 0.003 -> 0.001 (default)" in refusal(settings, "optimizer.lr=1e-3")
    assert "call the first stage `main`" in refusal(settings | {"stages": {"a": {}, "b": {}}})
    segue.train(settings | {"stages": {"main": {}, "fine": {"length": 2}}}, out="longer")
    page = write_report(["run", "longer"], None).read_text()
    assert "stages.fine.length" in page and "stages.fine.seed" not in page
