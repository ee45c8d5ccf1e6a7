compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
