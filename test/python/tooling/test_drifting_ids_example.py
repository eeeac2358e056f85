"""The example on a stream of drifting ids, from end to end."""

import math
import re
import sys

import drifting_ids


def test_the_rules_keep_a_tenth_of_the_rows_and_still_learn(monkeypatch, capsys, tmp_path):
    plot = tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["drifting_ids.py", "--steps", "200", "--plot", str(plot)])
    drifting_ids.main()
    found = re.findall(r"([\d,]+) rows, loss (\S+)", capsys.readouterr().out)
    (all_rows, _), (kept_rows, loss) = [(int(n.replace(",", "")), float(x)) for n, x in found]
    assert kept_rows <= 10_000 < all_rows / 10
    assert loss < 0.85 * math.log(2)
    assert plot.read_bytes().startswith(b"\x89PNG")
