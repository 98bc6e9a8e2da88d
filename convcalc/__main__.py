from convcalc.cli.main import main

main()
