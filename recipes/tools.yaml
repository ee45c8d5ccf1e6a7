# Tool calling over several turns: multiply three large numbers with a tool that takes two. For one GPU.
model_name_or_path: Qwen/Qwen3-0.6B
chat_template_kwargs: {enable_thinking: false}
dataset_name: products
tools: [multiply]
max_tool_calling_iterations: 3
reward_funcs: [product_reward]
output_dir: runs/tools

max_steps: 50
learning_rate: 3.0e-6
lr_scheduler_type: constant
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 256
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 1024

do_eval: true
per_device_eval_batch_size: 32
num_generations_eval: 2
logging_steps: 1
save_strategy: "no"
report_to: none
