"""Plans 1,000 tables on more and more ranks: the time, the balance, and what each rank sends."""

import random
import statistics
import time

from tbe_bench.markdown import markdown_table
from torch_tbe import OptimType
from torch_tbe.distributed import RankMemory, Table, TableWise, make_plan

TABLES = 1000
FULLNESS = 0.8  # of the ranks' memory


def main() -> None:
    draw = random.Random(0)
    tables = [
        Table(
            f"t{table}",
            rows=int(10 ** draw.uniform(2, 8)),
            dim=16 << draw.randrange(5),
            pooling_factor=draw.choice([1, 1, 5, 20, 100]),
        )
        for table in range(TABLES)
    ]
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD}
    total = make_plan(tables, 1, options).loads()[0].device
    rows = []
    for ranks in 8, 32, 128, 512, 1024:
        memory = RankMemory(device=int(total / ranks / FULLNESS))
        start = time.perf_counter()
        plan = make_plan(tables, ranks, options, memory=memory)
        seconds = time.perf_counter() - start
        device, _, _, lookups, traffic = zip(*plan.loads(), strict=True)
        rows.append(
            [
                f"{ranks:,}",
                f"{seconds:.1f} s",
                str(sum(isinstance(each, TableWise) for each in plan.values())),
                *(f"{max(each) / statistics.mean(each):.2f}" for each in (device, lookups)),
                *(f"{pick(traffic) / 2**20:,.0f}" for pick in (statistics.mean, max)),
            ]
        )
    balance = ["Memory, most / mean", "Lookups, most / mean"]
    sent = ["MiB sent per step, mean", "most"]
    print(markdown_table(["Ranks", "Time", "Whole tables", *balance, *sent], rows))


if __name__ == "__main__":
    main()
