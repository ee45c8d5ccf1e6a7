# One process for each GPU of this machine. Pass --num_processes for another number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
