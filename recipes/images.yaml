# Pictures of two shapes: name the colour of one, in a word. For one 24 GiB GPU.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_name: shapes
reward_funcs: [colour_reward]
output_dir: runs/images

max_steps: 30
learning_rate: 1.0e-5
lr_scheduler_type: constant
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 16
vllm_max_model_length: 1536

do_eval: true
per_device_eval_batch_size: 8
num_generations_eval: 2
logging_steps: 1
save_strategy: "no"
report_to: none
