from coli.cli import main

main()
