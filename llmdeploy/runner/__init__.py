"""Runs a Plan on its devices. It decides nothing that the Plan could have said.

    startup                         the entry: opens the devices, loads, compiles and warms up
    backend, machine_check          start JAX, and refuse a machine that is not the Plan's
    model_runner, step, batch       a language model, its one step function, and that step's input
    loader, weight_rows             repack the weights, and allocate the KV cache
    array_specs                     the shapes of weights and state
    cache_copy, cache_copier        copies for the prefix cache: `state_checkpoints`, `host_cache`
    sampler, sampling               from logits to tokens; `draft_sampler` does so for drafters
    image_encoder, encoder_steps    a vision encoder
    sites, kernels                  the devices and the kernel family behind each of a Plan's sites
    staging, staged_function        cut a step that spans devices into stages, and run those
    lowering, exporting, workers    lower GPU steps in other processes, and keep them on disk
    cluster, transfer               several hosts as one program
    kernel_check/                   compares GPU kernels with the reference, on a first start

The engine imports only `batch`, `cache_copy` and `sampling_metadata`, and those load no JAX.
"""
