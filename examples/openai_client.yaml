# Teaches a 135M model to answer a sum and a follow-up, each with the number alone. Runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: sums
agent_func: openai_client.py:two_sums
output_dir: runs/openai-client

max_steps: 10
learning_rate: 3.0e-5
lr_scheduler_type: constant
per_device_train_batch_size: 16
num_generations: 8
max_completion_length: 12  # for each reply
vllm_max_model_length: 256  # for a whole chat
bf16: false
gradient_checkpointing: false

do_eval: true
per_device_eval_batch_size: 40
num_generations_eval: 2
logging_steps: 1
save_strategy: "no"
report_to: none
