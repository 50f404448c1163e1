# Any config for FSDP will do. Add `--num_processes N` to the command for another number of ranks.
distributed_type: FSDP
num_processes: 2
num_machines: 1
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: FULL_STATE_DICT
