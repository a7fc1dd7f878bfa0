"""One file for each model family. `llmdeploy.arch.registry` lists them."""
