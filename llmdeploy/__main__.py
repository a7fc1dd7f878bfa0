from llmdeploy.cli.main import main

main()
