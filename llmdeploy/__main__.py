"""Makes `python -m llmdeploy` run the `llmdeploy` command."""

from llmdeploy.cli.main import main

main()
