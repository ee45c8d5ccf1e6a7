# Two machines of eight GPUs. On each, pass its --machine_rank and the first machine's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
