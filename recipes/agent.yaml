# An agent in an environment: find a secret number in six guesses. For one GPU.
model_name_or_path: Qwen/Qwen3-0.6B
chat_template_kwargs: {enable_thinking: false}
dataset_name: secrets
environment_factory: recipes.tasks.guessing.GuessingGame  # its `get_reward` is the reward
max_tool_calling_iterations: 6
output_dir: runs/agent

max_steps: 100
learning_rate: 3.0e-6
lr_scheduler_type: constant
per_device_train_batch_size: 16
gradient_accumulation_steps: 8
num_generations: 8
max_completion_length: 512  # for all turns together, with the tool's answers
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 1024

do_eval: true
per_device_eval_batch_size: 64
num_generations_eval: 2
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
