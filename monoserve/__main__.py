from monoserve.cli import main

main()
