from fitserve.cli.main import main

main()
