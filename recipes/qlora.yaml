# The maths task with QLoRA: a 4-bit base under an adapter, sized for one 16 GiB GPU. Needs the `math` extra and bitsandbytes.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
load_in_4bit: true
use_bnb_nested_quant: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: all-linear

dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
system_prompt: Reason step by step, and put your final answer within \boxed{}.
reward_funcs: [math_reward]
output_dir: runs/qlora

max_steps: 200
learning_rate: 2.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 512
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 1024

do_eval: true
per_device_eval_batch_size: 16
num_generations_eval: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
