# Teaches a 135M model to answer one-digit sums briefly. Runs on two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: sums
reward_funcs: [sums_reward]
output_dir: runs/quickstart

max_steps: 10
learning_rate: 3.0e-5
lr_scheduler_type: constant
per_device_train_batch_size: 16
num_generations: 8
max_completion_length: 16
vllm_max_model_length: 256
bf16: false
gradient_checkpointing: false
dataloader_pin_memory: false

do_eval: true
per_device_eval_batch_size: 40
logging_steps: 1
save_strategy: "no"
report_to: none
