"""Paging and planning under seeded random loads. Each simulated KV slot holds the prefix that it was computed from."""

import random
from array import array
from collections import Counter

import numpy as np
import pytest
import torch

from rollout import Sampling
from rollout.backends.resident.cache import Cache, State, fit_cache
from rollout.backends.resident.pages import PagePool
from rollout.backends.resident.prefill import page_tables
from rollout.backends.resident.scheduler import Scheduler, by_prompt, common_prefixes
from rollout.backends.resident.segments import END, START, Tiling, plan_step
from rollout.backends.resident.windows import WindowedPool
from rollout.batching.groups import Job, group_rows
from rollout.batching.stops import StopStrings
from rollout.model.spec import LayerSpec, ModelSpec
from rollout.prompts import EncodedRow

PAGE, NO_STOPS = 4, StopStrings(None, ())


def prefix(row, position):
    return row.tokens[: position + 1].tobytes()


class Memory:
    """One layer's slots. With a `window`, they are those of the window pages, and only that many keys are read."""

    def __init__(self, pool, window=0):
        self.pool, self.window, self.slots = pool, window, {}

    def page(self, page):
        return int(self.pool.window_pages[page]) if self.window else page

    def write(self, row, position):
        self.slots[self.page(row.pages[position // PAGE]), position % PAGE] = prefix(row, position)

    def copy(self, source, target):
        self.slots |= {(self.page(target), at): self.slots.get((self.page(source), at)) for at in range(PAGE)}

    def assert_stored(self, row, query, pages=None, keys=None):
        pages, first = row.pages if pages is None else pages, max(0, query + 1 - self.window) if self.window else 0
        for key in set(range(first, query)).intersection(range(query) if keys is None else keys):
            assert self.slots[self.page(pages[key // PAGE]), key % PAGE] == prefix(row, key)


def assert_plan_covers_each_key_once(memory, scheduler, tiling):
    rows = by_prompt(scheduler.running)
    pages, tables = page_tables(rows)
    lengths, passed = np.array([(len(row.tokens), row.passed) for row in rows]).T
    plan = plan_step(common_prefixes(rows), lengths, tables, tiling, PAGE, passed=passed if memory.window else None)
    keys, partials = [[] for _ in rows], []
    for first, count, table, start, end, piece in plan.segments.tolist():
        assert count <= tiling.shared_rows
        for at in range(first, first + count):
            assert piece < plan.partials[at, 1]
            partials.append(plan.partials[at, 0] + piece)
            keys[at] += range(start, end)
            memory.assert_stored(rows[at], rows[at].stored, pages[table:], range(start, end))
    assert [sorted(found) for found in keys] == [list(range(len(row.tokens))) for row in rows]
    assert sorted(partials) == list(range(plan.partials[:, 1].sum()))
    assert np.all(np.array([len(plan.segments), len(partials)]) <= tiling.capacity(len(rows)))


def run_calls(rng, pool, memory, calls):
    """Each call joins at a random step, and some are aborted."""
    jobs, aborted = [], []
    for prompts in calls:
        requests = [EncodedRow(array("i", prompt), rng.randint(1, 60 - len(prompt))) for prompt in prompts]
        jobs.append(Job(group_rows(requests, 0, False)[0], Sampling()))
    max_rows, later = rng.choice([1, 3, 40]), jobs[:]
    scheduler = Scheduler(pool, max_rows)
    tiling = Tiling(rng.randint(2, 9), 8, rng.randint(1, 30), rng.randint(1, 30), rng.randint(1, 9), rng.randint(1, 5))
    while later or not scheduler.done:
        if later and (scheduler.done or rng.random() < 0.3):
            scheduler.add(later.pop(), NO_STOPS)
        steps = rng.randint(1, 12)
        admission = scheduler.schedule(steps)
        assert 0 < len({row.slot for row in scheduler.running}) == len(scheduler.running) <= max_rows
        for row, start in admission.prefills:
            memory.assert_stored(row, start)
            for at in range(start, row.stored):
                memory.write(row, at)
        for source, target in admission.copies:
            memory.copy(source, target)
        assert_plan_covers_each_key_once(memory, scheduler, tiling)
        holders = Counter(page for row in scheduler.running for page in row.pages)
        assert len(holders) + pool.free == pool.pages
        if memory.window:
            held = {memory.page(page) for row in scheduler.running for page in row.pages[row.passed :]}
            assert len(held - {-1}) + pool.free_windows == pool._window_pages
        for row in scheduler.running:
            for _ in range(steps):
                if not row.finish_reason:
                    assert holders[row.pages[row.stored // PAGE]] == 1, "a row writes only to a page of its own"
                    memory.write(row, row.stored)
                    row.extend([rng.randrange(2)], [0.0], None, rng.random() < 0.02)
        for row in scheduler.running:
            memory.assert_stored(row, row.stored)
        scheduler.retire()
        if rng.random() < 0.03 and (job := rng.choice(jobs)) not in later:
            scheduler.abort(job)
            aborted.append(job)
    assert pool.free == pool.pages
    rows = [(job, group, one) for job in jobs if job not in aborted for group in job.groups for one in group.members]
    for job, _, member in rows:
        sample = job.samples[member.row]
        assert sample.finish_reason == "stop" or len(sample.token_ids) == member.max_tokens
    return [[*group.prompt, *job.samples[member.row].token_ids] for job, group, member in rows]


@pytest.mark.parametrize("seed", range(200))
def test_no_page_is_shared_wrongly_or_leaked_and_no_row_is_lost(seed):
    rng = random.Random(seed)
    pages, window = rng.choice([15, 16, 25, 60, 500]), rng.choice([1, 3, 4, 9, 30]) * (seed % 2)
    pool = WindowedPool(pages, rng.choice([15, 18, 40]), window, PAGE) if window else PagePool(pages, PAGE)
    memory, history = Memory(pool, window), []
    for _ in range(3):
        # With two token values, prefixes coincide all the time.
        distinct = [[rng.randrange(2) for _ in range(rng.randint(1, 25))] for _ in range(rng.randint(1, 5))]
        distinct += [[*tokens[:45], 1] for tokens in history[:6]]
        calls = [rng.choices(distinct, k=rng.randint(1, 15)) for _ in range(rng.randint(1, 3))]
        history = run_calls(rng, pool, memory, calls)


@pytest.mark.parametrize("seed", range(40))
def test_a_row_starts_from_the_state_of_its_own_tokens_and_kept_states_leak_nothing(seed):
    rng, states, reused = random.Random(seed), {}, 0
    pool, max_rows = PagePool(rng.choice([16, 25, 500]), PAGE, remembers=False), rng.choice([1, 3, 40])
    scheduler, memory, chats = Scheduler(pool, max_rows, keeps_states=True), Memory(pool), []
    for turn in range(40):
        prompts = [chat for chat in chats if len(chat) < 45] or [[rng.randrange(2)]] * rng.randint(1, 5)
        if chats or scheduler.done:
            requests = [EncodedRow(array("i", prompt), rng.randint(1, 12)) for prompt in prompts]
            scheduler.add(Job(group_rows(requests, turn, False)[0], Sampling()), NO_STOPS)
        admission = scheduler.schedule(steps := rng.randint(1, 12))
        for row, start in admission.prefills:
            assert not start or states[row.slot] == row.tokens[:start]
            states[row.slot], reused = row.tokens[:-1], reused + start
            for at in range(start, row.stored):
                memory.write(row, at)
        for source, target in admission.copies:
            memory.copy(source, target)
        states |= {fork.slot: states[first.slot] for first, fork in admission.forks}
        owners = [*scheduler.running, *scheduler._kept.values()]
        assert sorted([one.slot for one in owners] + scheduler._free_slots) == list(range(max_rows))
        assert len({page for one in owners for page in one.pages}) + pool.free == pool.pages
        for row in scheduler.running:
            assert states[row.slot] == row.tokens[:-1]
            for _ in range(min(steps, row.max_length - len(row.tokens))):
                memory.write(row, row.stored)
                states[row.slot] = row.tokens[:]
                row.extend([rng.randrange(2)], [0.0], None, False)
        for row in scheduler.running:
            memory.assert_stored(row, row.stored)
        chats = [[*row.tokens, *[1] * rng.randrange(3)] for row in scheduler.running if row.finish_reason]
        scheduler.retire()
    assert reused or max_rows < 5


def test_a_row_without_a_kept_state_takes_the_slot_that_no_arriving_row_needs():
    scheduler, prompts = Scheduler(PagePool(100, PAGE, remembers=False), 3, keeps_states=True), [[1], [2], [3]]
    for starts in ([0, 0, 0], [0, 1, 1]):
        scheduler.add(
            Job(group_rows([EncodedRow(array("i", p), 1) for p in prompts], 0, False)[0], Sampling()), NO_STOPS
        )
        assert [start for _, start in scheduler.schedule(1).prefills] == starts
        for row in scheduler.running:
            row.extend([7], [0.0], None, False)
        scheduler.retire()
        prompts = [[0], [1, 7], [2, 7]]


def test_a_groups_prompt_is_stored_and_read_once():
    groups, _ = group_rows([EncodedRow(array("i", [token] * 41), 2) for token in (1, 2) for _ in range(8)], 0, False)
    pool = PagePool(100, PAGE)
    scheduler = Scheduler(pool, 16)
    scheduler.add(Job(groups, Sampling()), NO_STOPS)
    scheduler.schedule(2)
    assert pool.pages - pool.free == 2 * 10 + 16
    _, tables = page_tables(scheduler.running)
    plan = plan_step(common_prefixes(scheduler.running), np.full(16, 41), tables, Tiling(8, 8, 4, 4, 8, 4), PAGE)
    assert (plan.segments[:, END] - plan.segments[:, START]).sum() == 2 * 40 + 16


@pytest.mark.parametrize("seed", range(10))
def test_layers_get_memory_of_their_own_and_leave_little_unused(seed):
    rng = random.Random(seed)
    shapes = [("full", 64, 0), ("window", 32, 8), ("linear", 16, 0)]
    kinds = [LayerSpec(mixer, 2, 1, size, window, None, 0, 0) for mixer, size, window in shapes]
    spec = ModelSpec(0, 0, (kinds[0], *rng.choices(kinds, k=24), kinds[0]._replace(kv_source=0)))
    memory, share = torch.zeros(rng.randint(1, 5) << 19, dtype=torch.uint8), rng.choice([1.0, 0.2])
    size = fit_cache(spec, len(memory), torch.float16, PAGE, rng.choice([2, 1000]), 100, share)
    cache = Cache(spec, size, torch.float16, memory)
    assert cache.of_layers[-1] is cache.of_layers[0]
    assert size.longest_row >= 100
    assert size.window_pages in ((0,) if share == 1 or size.pages <= 25 else (25, int(size.pages * share)))
    tensors = [part for one in cache.of_layers[:-1] for part in (one if isinstance(one, State) else [one])]
    for tensor in tensors:
        tensor.view(torch.uint8).add_(1)
    assert memory.sum() == sum(tensor.nbytes for tensor in tensors) == memory.count_nonzero()
    assert memory.float().mean() > 0.95
