# Several CPU processes. Beside an accelerator, also pass --training.device cpu.
# The type is not a mistake: without MPI, MULTI_CPU silently starts one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
