"""Nothing but training consumes a stream, and each row that is read is sampled from."""

from collections import deque

import pytest
import trl
from datasets import IterableDataset

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.runs import KINDS, SAVING, SMALL, UNEVEN, Run, noisy, task
from tests.helpers.training import arguments, logged


class Queue:
    """It hands each task out once, and its stream ends whenever it is empty."""

    def __init__(self, count):
        self.waiting, self.taken = deque(range(count)), []
        self.stream = IterableDataset.from_generator(self._take)

    def _take(self):
        while self.waiting:
            self.taken.append(self.waiting.popleft())
            yield task(self.taken[-1])


FEATURES = {
    "dynamic sampling": {"dynamic_sampling": 3},
    "staleness": {"max_staleness": 3} | UNEVEN,
    "both": {"dynamic_sampling": 3, "max_staleness": 2} | UNEVEN,
    "reuse": {"num_iterations": 2, "gradient_accumulation_steps": 2},
    "drop": {"overlong_prompts": "drop"},
    "saving": SAVING,
}


@pytest.mark.parametrize("case", [*KINDS, *FEATURES])
def test_each_task_that_leaves_a_queue_is_sampled_from_once(tmp_path, case):
    queue, held_out = Queue(300), Queue(4)
    kind, settings = case if case in KINDS else "grpo", FEATURES.get(case, {})
    run = Run(
        tmp_path, queue.stream, kind, options={"eval_dataset": held_out.stream}, shuffle_dataset=False, **settings
    )
    assert next(iter(run.trainer.train_dataset)) == task(0)
    assert (queue.taken, held_out.taken) == ([0], [])
    assert sorted(run.train().numbers) == queue.taken
    assert sorted(run.train().numbers) == queue.taken  # a second call goes on with the queue
    assert len(queue.taken) >= 12
    assert not held_out.taken


@pytest.mark.parametrize("kind", KINDS)
def test_at_the_defaults_a_queue_is_not_read_ahead_to_be_shuffled(tmp_path, capsys, kind):
    queue = Queue(300)
    run = Run(tmp_path, queue.stream, kind, shuffle_dataset=True)
    assert run.train().numbers == queue.taken
    assert run.train().numbers == queue.taken
    assert capsys.readouterr().out.count("so it is not shuffled") == 1


@pytest.mark.parametrize("settings", [{}, FEATURES["both"]], ids=["plain", "both"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_queue_is_trained_on_to_its_end(tmp_path, settings, shuffle):
    run = Run(tmp_path, Queue(14).stream, shuffle_dataset=shuffle, max_steps=20, **settings).train()
    assert sorted(run.numbers) == list(range(14))


def test_a_queue_may_be_filled_after_the_constructor_and_by_the_rewards(tmp_path):
    waiting = deque([0])

    def take():
        while True:
            yield task(waiting.popleft())  # which raises where a real queue would block

    def refilling(prompts, **columns):
        waiting.extend(int(prompt.split()[1]) + 2 for prompt in prompts[::2])
        return noisy(prompts, **columns)

    run = Run(tmp_path, IterableDataset.from_generator(take), reward=refilling, shuffle_dataset=False)
    waiting.append(1)
    assert run.train().numbers == list(range(12))


def test_rows_that_a_look_at_the_first_has_pulled_in_are_kept(tmp_path):
    queue = Queue(300)
    stream = queue.stream.map(lambda batch: batch, batched=True, batch_size=6)
    assert Run(tmp_path, stream, shuffle_dataset=False).train().numbers == queue.taken == list(range(12))


@pytest.mark.parametrize(("shards", "shuffle"), [(1, True), (3, True), (3, False)])
def test_a_stream_that_can_be_read_again_comes_in_trls_order_in_every_pass(tmp_path, shards, shuffle):
    def rows(parts):
        return (task(number) for part in parts for number in range(part, 7, shards))

    stream = IterableDataset.from_generator(rows, gen_kwargs={"parts": list(range(shards))})
    stream = stream.shuffle(seed=3, buffer_size=4)
    args = arguments(
        tmp_path, trl.GRPOConfig, per_device_train_batch_size=4, num_generations=2, shuffle_dataset=shuffle
    )
    loader = trl.GRPOTrainer(tiny_model(**SMALL), noisy, args, stream, None, tiny_tokenizer()).get_train_dataloader()
    expected = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        expected += [row["prompt"] for batch in loader for row in batch[::2]]
    run = Run(tmp_path, stream, shuffle_dataset=shuffle, max_steps=9).train()
    assert [task(number)["prompt"] for number in run.numbers] == expected


def test_memory_is_planned_for_longer_prompts_than_a_streams_first(tmp_path):
    stream = IterableDataset.from_generator(lambda: [task(1), {"prompt": "Task 2 " + "x" * 490}])
    run = Run(tmp_path, stream, max_steps=1)
    assert run.trainer._training_needs().row_tokens == 512
    assert logged(run.train().trainer, "rollout/prompt_tokens")[0] > 2 * 490
    assert Run(tmp_path, stream, vllm_max_model_length=64).trainer._training_needs().row_tokens == 64


def test_resuming_takes_no_task_from_a_queue_to_skip_it(tmp_path):
    queue = Queue(300)
    first = Run(tmp_path, queue.stream, shuffle_dataset=False, max_steps=2, **SAVING).train()
    with pytest.raises(ValueError, match=r"starts with another row, as a queue.*`ignore_data_skip=True`"):
        first.train(True)
    first.trainer.args.ignore_data_skip, first.trainer.args.max_steps = True, 4
    assert first.train(True).numbers == queue.taken == list(range(8))
