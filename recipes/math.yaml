# Grade-school maths, with answers checked by math-verify. For one 80 GiB GPU. Needs the `math` extra.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
system_prompt: Reason step by step, and put your final answer within \boxed{}.
reward_funcs: [math_reward]
output_dir: runs/math

max_steps: 200
learning_rate: 2.0e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
per_device_train_batch_size: 16
gradient_accumulation_steps: 16
num_generations: 8
max_completion_length: 512
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 1024

eval_strategy: steps
eval_steps: 50
per_device_eval_batch_size: 32
num_generations_eval: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
