"""The site's charts show what the benchmarks printed."""

from tbe_bench import charts
from tbe_bench.markdown import markdown_table


def test_a_printed_table_is_read_back():
    table = markdown_table(["workload", "a", "b"], [["small", "1.50", "2.0x"], ["big", "3", "4x"]])
    assert charts.read_ratios(f"# Title\n\n{table}\n\n") == (
        "Title",
        {"a": {"small": 1.5, "big": 3}, "b": {"small": 2, "big": 4}},
    )


def test_a_wide_table_is_turned():
    table = markdown_table(["case", "small", "big"], [["known", "1.5", "3"]])
    assert charts.read_ratios(f"# Title\n{table}")[1] == {"known": {"small": 1.5, "big": 3}}
