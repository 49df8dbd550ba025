import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import config, merged, stop_at, write
from setups import STAGED

import segue
from segue.tools.report.page import write_report

NASTY = '</text></svg><script>document.title="owned"</script><img src=x onerror=alert(1)> $\\frac{a$ ../..'


@pytest.fixture
def page():
    settings = merged(STAGED, {"hooks__draw": {"type": "setups.Draw", "name": NASTY}, "log__timing": True})
    stop_at(settings, "one", "b:3")
    segue.train(settings, out="one")
    stop_at(merged(settings, {"optimizer__lr": 0.05}), "<b>two", "a:5")
    with Path("<b>two/metrics.jsonl").open("a") as file:
        file.write('{"stage": "a", "st')
    return write_report(["one", "<b>two"], None)


def test_the_report_compares_runs_and_keeps_names_as_text(page):
    text = page.read_text()
    assert "<td>optimizer.lr</td><td>0.1</td><td>0.05</td>" in text and "<td>seed" not in text
    assert all(
        part in text for part in ("resumed at step 11", "val/confusion", "Where the time goes", "data:image/webp")
    )
    assert not re.search(r'<script|<img src=x|<b>|(src|href)="(?!data:|#)', text)
    assert all(Path("one/stages") in each.parents for each in Path().rglob("*.png"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(page):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={Path.cwd()}/profile", *quiet]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", page.resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>one, &lt;b&gt;two</title>" in shown and "<script" not in shown
    assert shown.count("<svg") == page.read_text().count("<svg") > 5


def test_a_long_run_makes_a_small_page_and_only_a_report_is_replaced():
    segue.train(config(), out="run")
    write("run/metrics.jsonl", "".join(f'{{"stage": "main", "step": {n}, "lr": {n % 7}}}\n' for n in range(50_000)))
    assert (
        write_report(["run"], None) == write_report(["run"], None) and Path("run/report.html").stat().st_size < 200_000
    )
    with pytest.raises(segue.InputError, match="not a Segue report"):
        write_report(["run"], Path("run/config.yaml"))
