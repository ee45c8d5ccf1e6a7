# Answer a sum, and then check it, in the environment of checked_sums.py. For one GPU.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset_name: sums
agent_func: verifiers_env.py:play
output_dir: runs/verifiers_env

max_steps: 50
learning_rate: 3.0e-6
lr_scheduler_type: constant
per_device_train_batch_size: 32
num_generations: 8
max_completion_length: 128  # for each reply
vllm_max_model_length: 2048  # for a whole chat
reward_timeout: 300
reward_retries: 1
logging_steps: 1
save_strategy: "no"
report_to: none
