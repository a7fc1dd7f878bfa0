"""Checks the GPU kernels that a plan uses against the float32 reference, on the card itself.

`plan_calls` lists the operations that a plan calls, each as an `OpCall`. `shrinking` makes small
versions of a call that run the same code, and `trials` runs those on `random_inputs`. `pass_cache`
remembers what has passed. `startup_check` does all this at a start; `tune` uses the same
parts to check the settings that it tries.
"""
