# DeepSpeed on NPU, CUDA or CPU. Set the number of processes with --num_processes, and swap the JSON with --deepspeed.
# Precision, clipping and accumulation are left to the flags of train.py.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 1
deepspeed_config:
  deepspeed_config_file: recipes/deepseek_v3/ds_config.json
  deepspeed_multinode_launcher: standard
  zero3_init_flag: false
