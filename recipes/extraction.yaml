# An order's fields as JSON. The schema fixes the form, so the reward is about the values. Runs on two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: orders
reward_funcs: [fields_reward]
output_dir: runs/extraction
constraint:
  type: object
  properties:
    item: {type: string, pattern: "^[A-Za-z ]{1,20}$"}
    quantity: {type: integer, minimum: 0, maximum: 999}
    city: {type: string, pattern: "^[A-Za-z ]{1,20}$"}
  required: [item, quantity, city]
  additionalProperties: false

max_steps: 8
learning_rate: 2.0e-5
lr_scheduler_type: constant
per_device_train_batch_size: 16
num_generations: 8
max_completion_length: 40
vllm_max_model_length: 256
gradient_checkpointing: false

do_eval: true
per_device_eval_batch_size: 32
num_generations_eval: 2
logging_steps: 1
save_strategy: "no"
report_to: none
