# Qwen3.5 with LoRA, on grade-school maths. For one GPU. Needs the `math` extra.
model_name_or_path: Qwen/Qwen3.5-2B
chat_template_kwargs: {enable_thinking: false}
dtype: bfloat16
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
# Attention, the Gated DeltaNets and the MLPs. `all-linear` would also adapt the vision tower, which text never reaches.
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj_qkv, in_proj_z, out_proj, gate_proj, up_proj, down_proj]

dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
system_prompt: Reason step by step, and put your final answer within \boxed{}.
reward_funcs: [math_reward]
output_dir: runs/qwen3_5

max_steps: 200
learning_rate: 2.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
num_generations: 8
max_completion_length: 768
vllm_importance_sampling_mode: token_truncate  # the default mode drops long completions
vllm_max_model_length: 1280

do_eval: true
per_device_eval_batch_size: 64
num_generations_eval: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
