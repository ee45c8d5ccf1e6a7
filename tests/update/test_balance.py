"""Sharing a step's rows out among ranks. `test_update_ranks.py` checks the gradient on two real ones."""

import random

import pytest

from benchmarks.common.workloads import WORKLOADS
from benchmarks.experiments import balance
from trainers.update.balance import GroupCost, RowCost, share_out


def test_every_row_runs_once_in_passes_that_fit():
    rng = random.Random(0)
    for _ in range(200):
        ranks, least, groups = rng.randint(2, 9), rng.randint(1, 3), []
        for group in range(rng.choice([0, 1, 3, 20])):
            costs = [rng.choice([0, 0.01, rng.random() * 0.7]) for _ in range(rng.randint(1, 8))]
            rows = [RowCost(cost, rng.randrange(ranks), 8 * group + at) for at, cost in enumerate(costs)]
            groups.append(GroupCost(rng.random() * 0.3, rows))
        most = rng.choice([None, least, least + 2])
        dealt = share_out(groups, ranks, least, most, 0.02)
        [passes], parts = set(map(len, dealt)), [part for own in dealt for part in own]
        assert len(dealt) == ranks
        assert least <= passes <= (most or passes)
        assert sorted(row for part in parts for row in part.rows) == sorted(row for one in groups for row in one.rows)
        for part in parts:
            prompts = sum(groups[group].prompt for group in {row.place // 8 for row in part.rows})
            assert part.load == pytest.approx(prompts + sum(row.cost for row in part.rows))
            assert part.load <= 1 + 1e-9 or passes == most


def test_a_batch_that_is_already_even_stays_where_it_is():
    groups = [GroupCost(0.1, [RowCost(0.1, rank, place) for place in range(4)]) for rank in range(8)]
    assert [sorted(part.rows) for [part] in share_out(groups, 8, 1, None, 0.02)] == [one.rows for one in groups]


@pytest.mark.parametrize(("workload", "setup"), [("reasoning", "ddp"), ("tail", "sharded")])
def test_the_busiest_of_eight_ranks_has_at_most_a_tenth_more_than_the_mean(workload, setup):
    found = balance.measure(balance.batches_of(WORKLOADS[workload], 8, 0), balance.LOSSES[setup], 4, 20480)
    assert 1 <= found["balanced_busiest"] <= 1.1 < found["unbalanced_busiest"]
