# Several machines of any device; num_processes counts them all. scripts/run_train_multinodes.sh overrides the
# numbers and the address.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
