# Long reasoning: hard maths, with up to 8,192 tokens to think and answer. For one 80 GiB GPU. Needs the `math` extra.
model_name_or_path: Qwen/Qwen3-1.7B
dataset_name: trl-lib/DeepMath-103K
system_prompt: Put your final answer within \boxed{}.
reward_funcs: [reasoning_accuracy_reward]  # only what follows </think> counts
output_dir: runs/reasoning

max_steps: 200
learning_rate: 1.0e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
per_device_train_batch_size: 4
gradient_accumulation_steps: 32
num_generations: 8
max_completion_length: 8192
max_staleness: 2  # a step does not wait for its longest completions: they go on for up to two more steps
epsilon_high: 0.28
vllm_max_model_length: 9216

test_split_size: 64
eval_strategy: steps
eval_steps: 50
per_device_eval_batch_size: 64
num_generations_eval: 1
logging_steps: 1
save_steps: 25
save_total_limit: 2
report_to: none
