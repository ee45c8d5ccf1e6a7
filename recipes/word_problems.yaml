# Generated word problems, to compare with stock TRL. Meant for under half an hour on one 24 GiB GPU.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset_name: word_problems
reward_funcs: [last_number_reward]
output_dir: runs/word_problems

max_steps: 100
learning_rate: 2.0e-6
lr_scheduler_type: constant
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
num_generations: 8
max_completion_length: 192
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 384
gradient_checkpointing: false

do_eval: true
per_device_eval_batch_size: 32
num_generations_eval: 2
logging_steps: 1
save_strategy: "no"
report_to: none
