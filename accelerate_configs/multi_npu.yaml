# One process per Ascend NPU. Set their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_NPU
num_machines: 1
num_processes: 8
