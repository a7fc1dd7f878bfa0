"""The blocks that models are composed of. `llmdeploy.arch.block.Block` says what each declares."""
